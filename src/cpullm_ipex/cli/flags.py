"""The flags that several commands share, and the options built from them."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from ..options import CapacityOptions, ChatOptions, EngineOptions, HttpOptions, ServiceOptions
from . import argument_types, vllm_compat

logger = logging.getLogger("cpullm_ipex")

MODEL_HELP = "a Hugging Face model name, a local directory or a .gguf file"
QUANTIZATIONS = ("int8", "int4")
DTYPES = {name: name for name in ("auto", "bfloat16", "float16", "float32")}
DTYPES |= {"half": "float16", "float": "float32"}
TOOL_FORMATS = ("hermes", "llama3_json", "mistral", "granite")
SAMPLING_DEFAULT_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def add_weight_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("weights").add_argument
    add_argument("--dtype", choices=DTYPES, default="auto", help="default: the checkpoint's")
    add_argument(
        "--quantization",
        "-q",
        choices=(*QUANTIZATIONS, *vllm_compat.STORED_FORMATS),
        metavar="{int8,int4}",
        help="quantize the weights while loading",
    )
    add_argument(
        "--kv-cache-dtype", choices=("auto", "int8"), default="auto", help="default: the model's"
    )
    add_argument(
        "--backend",
        choices=("auto", "jit", "ipex", "torch"),
        default="auto",
        help="JIT kernels, IPEX or torch (default: the fastest that passes its check)",
    )


def build_weight_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.quantization in vllm_compat.STORED_FORMATS:
        logger.info(
            "--quantization %s is ignored: the format is read from the checkpoint.",
            args.quantization,
        )
    return {
        "dtype": DTYPES[args.dtype],
        "backend": args.backend,
        "quantization": args.quantization if args.quantization in QUANTIZATIONS else None,
        "kv_cache_dtype": args.kv_cache_dtype,
    }


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("model").add_argument
    add_argument("--model", dest="named_model", metavar="MODEL", help=MODEL_HELP)
    add_argument("--revision", help="a branch, tag or commit on the Hub")
    add_argument("--tokenizer", help="default: the model's")
    add_argument("--hf-token", help="default: HF_TOKEN, or the saved login")
    add_argument("--download-dir", help="default: the Hugging Face cache")
    add_argument("--trust-remote-code", action="store_true", help="allow the model's custom code")
    add_weight_flags(parser)
    add_argument = parser.add_argument_group("scheduling").add_argument
    add_argument(
        "--max-model-len",
        type=argument_types.parse_size,
        help="context length (default: the model's)",
    )
    add_argument(
        "--max-num-seqs",
        type=argument_types.parse_positive_int,
        default=CapacityOptions.max_num_seqs,
        help="default: 64",
    )
    add_argument(
        "--max-num-batched-tokens",
        type=argument_types.parse_size,
        help="tokens per step (default: 256 or 512)",
    )
    add_argument(
        "--kv-cache-memory-bytes",
        type=argument_types.parse_size,
        help="default: 4G, or half of the available memory",
    )
    add_argument(
        "--gpu-memory-utilization",
        type=argument_types.parse_fraction,
        help="fraction of the available memory for the KV cache",
    )
    add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    add_argument(
        "--speculation",
        default="auto",
        metavar="auto|off|DRAFT",
        help="speculative decoding: n-gram lookup (default), off, or a draft model",
    )
    add_argument = parser.add_argument_group("prompts").add_argument
    add_argument("--chat-template", help="a Jinja file or string (default: the model's)")
    add_argument(
        "--default-chat-template-kwargs",
        type=argument_types.parse_json_object,
        default={},
        metavar="JSON",
    )
    add_argument(
        "--tool-call-parser", choices=TOOL_FORMATS, help="default: chosen from the chat template"
    )
    add_argument(
        "--generation-config",
        choices=("auto", "vllm"),
        default="auto",
        help="vllm ignores the checkpoint's sampling defaults",
    )
    add_argument(
        "--override-generation-config",
        type=argument_types.parse_json_object,
        default={},
        metavar="JSON",
    )
    add_argument("--seed", type=int, help="seed for requests that have none")
    parser.set_defaults(
        model=None,
        lora_modules=[],
        runner="generate",
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
    )


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("serving").add_argument
    add_argument(
        "--served-model-name", nargs="+", default=[], help="model names in the API (default: MODEL)"
    )
    add_argument(
        "--lora-modules",
        nargs="+",
        type=argument_types.parse_adapter,
        action="extend",
        default=[],
        metavar="NAME=PATH",
    )
    add_argument(
        "--runner",
        choices=("auto", "generate", "pooling"),
        default="auto",
        help="pooling serves embeddings or reranking",
    )
    add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=argument_types.parse_positive_int,
        default=1,
        help="number of ranks that each layer is split across",
    )
    add_argument(
        "--pipeline-parallel-size",
        "-pp",
        type=argument_types.parse_positive_int,
        default=1,
        help="number of pipeline stages",
    )
    add_argument(
        "--hang-timeout",
        type=argument_types.parse_seconds,
        default=ServiceOptions.hang_timeout,
        help="seconds without progress before the engine is restarted (default: 60)",
    )
    add_argument(
        "--share-prefix-cache",
        action="store_true",
        help="let clients with different API keys share cached prefixes",
    )
    vllm_compat.add_flags(parser)


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("HTTP").add_argument
    add_argument("--host", default=HttpOptions.host, help="default: %(default)s")
    add_argument(
        "--port",
        type=argument_types.parse_port,
        default=HttpOptions.port,
        help="default: %(default)s",
    )
    add_argument("--api-key", nargs="+", help="keys that clients must send (default: VLLM_API_KEY)")
    add_argument(
        "--allowed-origins",
        nargs="+",
        type=argument_types.parse_origins,
        default=[],
        help="for CORS (default: none)",
    )
    add_argument(
        "--allowed-hosts",
        nargs="+",
        default=[],
        metavar="NAME",
        help="host names that a proxy uses for this server, or * for any",
    )
    add_argument(
        "--max-queued",
        type=argument_types.parse_positive_int,
        default=ServiceOptions.max_queued,
        help="maximum queued sequences; further requests get 429 (default: %(default)s)",
    )
    add_argument(
        "--shutdown-timeout",
        type=argument_types.parse_seconds,
        default=HttpOptions.shutdown_timeout,
        help="seconds for open requests to finish (default: 10)",
    )
    for name in ("certfile", "keyfile", "ca-certs"):
        add_argument(f"--ssl-{name}", metavar="FILE")
    add_argument(
        "--ssl-cert-reqs",
        type=int,
        choices=(0, 1, 2),
        default=0,
        help="2 requires a client certificate",
    )


def build_engine_options(args: argparse.Namespace) -> EngineOptions:
    if not (args.model or args.named_model) and len(getattr(args, "served_model_name", ())) > 1:
        args.model = args.served_model_name.pop()  # that flag consumes all following arguments
    if len(models := {args.model, args.named_model} - {None}) != 1:
        raise ValueError("specify exactly one model, as a positional argument or with --model")
    vllm_compat.log_ignored_variables()
    hub_options = {
        "revision": args.revision,
        "token": args.hf_token,
        "cache_dir": args.download_dir,
    }
    load_options = {
        name: value for name, value in hub_options.items() if value
    } | build_weight_options(args)
    load_options |= {"speculation": args.speculation, "trust_remote_code": args.trust_remote_code}
    if len(adapters := dict(args.lora_modules)) < len(args.lora_modules):
        raise ValueError("--lora-modules has two adapters with the same name")
    capacity = CapacityOptions(
        max_model_len=args.max_model_len,
        kv_cache_memory_bytes=args.kv_cache_memory_bytes or vllm_compat.read_kv_cache_bytes(),
        memory_fraction=args.gpu_memory_utilization,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        enable_prefix_caching=args.enable_prefix_caching,
    )
    return EngineOptions(
        model=models.pop(),
        load_options=load_options,
        capacity=capacity,
        adapters=adapters,
        runner=args.runner,
        tokenizer=args.tokenizer,
        tensor_parallel_size=args.tensor_parallel_size,
        pipeline_parallel_size=args.pipeline_parallel_size,
    )


def build_chat_options(args: argparse.Namespace) -> ChatOptions:
    from ..engine.scheduling.request import SamplingConfig

    template, overrides = args.chat_template, args.override_generation_config
    if template and "{" not in template:
        try:
            template = Path(template).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"--chat-template: {template} is not UTF-8 text") from None
    if template:
        _check_template(template)
    if unknown_keys := overrides.keys() - set(SAMPLING_DEFAULT_KEYS):
        raise ValueError(
            f"--override-generation-config has {min(unknown_keys)}; "
            f"the supported keys are {', '.join(SAMPLING_DEFAULT_KEYS)}"
        )
    try:
        SamplingConfig(**overrides)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--override-generation-config: {error}") from None
    return ChatOptions(
        template=template,
        template_kwargs=args.default_chat_template_kwargs,
        tool_format=args.tool_call_parser,
        sampling_defaults=overrides,
        use_checkpoint_defaults=args.generation_config == "auto",
        seed=args.seed,
    )


def _check_template(template: str) -> None:
    """Check the syntax of `template`, ignoring the `generation` tag of transformers.

    That tag only marks a span.
    """
    import re

    import jinja2

    stripped_template = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(stripped_template)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"--chat-template, line {error.lineno}: {error}") from None


def build_service_options(
    args: argparse.Namespace, engine: EngineOptions, max_queued: int
) -> ServiceOptions:
    names = tuple(args.served_model_name) or (engine.model,)
    if duplicate_names := engine.adapters.keys() & set(names):
        raise ValueError(f"{min(duplicate_names)} names both the model and an adapter")
    return ServiceOptions(names, max_queued, args.hang_timeout, args.share_prefix_cache)


def build_http_options(args: argparse.Namespace) -> HttpOptions:
    keys = args.api_key or list(filter(None, [os.environ.get("VLLM_API_KEY")]))
    if not all(keys):
        raise ValueError("--api-key is empty")
    origins = tuple(origin for origin_list in args.allowed_origins for origin in origin_list)
    return HttpOptions(
        host=args.host,
        port=args.port,
        api_keys=tuple(keys),
        allowed_origins=origins,
        shutdown_timeout=args.shutdown_timeout,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        ssl_ca_certs=args.ssl_ca_certs,
        ssl_cert_reqs=args.ssl_cert_reqs,
        allowed_hosts=tuple(args.allowed_hosts),
    )
