"""Jobs of several processes, started through msrun.

msrun's scheduler runs the workers' script too, and with `RANK_ID` 0. It must not act as rank 0.
"""

import os
from typing import NoReturn

from mindllm.launch.cluster import Cluster, visible_cards
from mindllm.launch.supervisor import check_host, run_alone, run_workers


def is_under_msrun() -> bool:
    return "MS_ROLE" in os.environ


def is_scheduler() -> bool:
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def serve_as_scheduler() -> NoReturn:
    """Introduce the workers to one another, and exit when they have. This takes no card and writes no file."""
    import mindspore
    from mindspore import communication

    mindspore.set_device("CPU")
    communication.init()
    raise SystemExit(0)
