"""Jobs of several processes, started through msrun."""

from mindllm.launch.cluster import Cluster, visible_cards
from mindllm.launch.scheduler import is_scheduler, is_under_msrun, serve_as_scheduler
from mindllm.launch.supervisor import check_host, run_alone, run_workers
