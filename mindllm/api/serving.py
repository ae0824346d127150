"""OpenAI's API, for trying and scoring a model."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec

from mindllm import console, launch
from mindllm.api.inference import engine_of, inference_job, prompter_of
from mindllm.api.job import ConfigSource
from mindllm.checkpoint import history
from mindllm.config import Config
from mindllm.errors import UserError
from mindllm.result import Result
from mindllm.serving.completions import ServedModel
from mindllm.serving.scheduler import Scheduler
from mindllm.training.signals import stop_requests

logger = logging.getLogger(__name__)

API_KEY = "MINDLLM_API_KEY"
_CONTEXT = 4096  # by default. Each slot of the cache has room for it all.


def serve(config: ConfigSource, overrides: Sequence[str] = (), *, host: str = "127.0.0.1", port: int = 8000) -> Result:
    """Answer requests until Ctrl-C or SIGTERM. If MINDLLM_API_KEY is set, each must bring that key."""
    if launch.is_under_msrun():
        raise UserError("serve runs on one device, and not under msrun. For a larger model, export it to vLLM.")
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UserError("serve needs Starlette and Uvicorn: pip install 'mindllm[serve]'.")
    from mindllm.serving.app import build_app, serving

    job = inference_job(config, overrides, generates=True)
    settings, api_key = job.config.generation, os.environ.get(API_KEY)
    with _bound(host, port) as listener:  # first, so that a port in use does not wait for the model
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            logger.warning("Whoever can reach %s can use this server. Set %s to ask for a key.", host, API_KEY)
        model = job.open_newest()
        arch, name = model.architecture, _name(job.config)
        context = min(settings.max_length or _CONTEXT, arch.context)
        plain, chat = (prompter_of(job, model, chat=is_chat) for is_chat in (False, True))
        generator = engine_of(job, model).generator(settings.batch, context)
        with console.phase("Compiling the other graphs"):
            generator.warm_up()
        scheduler, url = Scheduler(generator), f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        app = build_app(ServedModel(name, plain, chat, arch.vocab, context, settings), scheduler, api_key)
        with stop_requests() as stop, serving(app, listener):
            logger.info(
                "Serving %s at %s: %d requests at once, of up to %d tokens.", name, url, settings.batch, context
            )
            scheduler.run(lambda: stop.received)
    return Result(f"Prompts served: {scheduler.served:,}.", url=url, prompts=scheduler.served)


def _bound(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error


def _name(config: Config) -> str:
    """A tuned model does not go by its base's name."""
    if history.complete_folders(config.output_dir):
        return config.output_dir
    return (config.lora and config.lora.weights) or config.model.weights or config.output_dir
