"""Virtual Ascend cards: stand-ins for CANN's libraries, under which MindSpore's Ascend runtime runs on host memory."""

from mindllm.virtual.machine import environment, why_untried
