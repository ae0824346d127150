"""Checks of a machine: versions, and a short real trial of its devices."""

from mindllm.doctor.report import examine
