"""The subcommands and their argument parser."""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Coroutine, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import package_conflicts
from ..model_paths import format_load_error
from ..options import get_torchrun_rank_info
from . import argument_types, doctor, flags


def _run_until_stopped(coroutine: Coroutine[Any, Any, None]) -> bool:
    """Run `coroutine`, and return False if SIGTERM cancelled it. Ctrl-C also cancels it."""
    import asyncio
    import contextlib
    import signal

    async def run_cancellable() -> None:
        task = asyncio.current_task()
        assert task
        with contextlib.suppress(NotImplementedError):  # Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await coroutine

    try:
        asyncio.run(run_cancellable())
    except asyncio.CancelledError:
        return False
    return True


def _run_serve(args: argparse.Namespace) -> None:
    engine, rank_info = flags.build_engine_options(args), get_torchrun_rank_info()
    service = flags.build_service_options(args, engine, args.max_queued)
    options = (engine, flags.build_chat_options(args), service, flags.build_http_options(args))
    if rank_info and (world_size := int(os.environ["WORLD_SIZE"])) != engine.world_size:
        raise ValueError(
            f"torchrun started {world_size} ranks, but -tp times -pp is {engine.world_size}"
        )
    from ..serving.supervision.restart_loop import RestartLoop
    from ..serving.web.server import serve

    _run_until_stopped(
        RestartLoop(engine).run() if rank_info and rank_info.rank else serve(*options)
    )


def _run_chat(args: argparse.Namespace) -> None:
    engine, options = flags.build_engine_options(args), flags.build_chat_options(args)
    package_conflicts.disable_conflicting_packages()
    from ..offline.terminal import run_chat
    from ..serving.processing.schema import Settings

    settings = Settings.parse(
        json.dumps({"temperature": args.temperature, "max_tokens": args.max_tokens})
    )
    run_chat(engine, options, settings, args.system_prompt)


def _run_batch(args: argparse.Namespace) -> None:
    from ..offline.batch import open_batch
    from ..serving.service import start_service

    if not (input_path := args.input or args.input_file):
        raise ValueError("specify the input file of requests")
    with open_batch(input_path, args.output) as job:
        args.named_model = args.named_model or job.model
        if not args.named_model:
            raise ValueError("no request specifies a model; pass --model")
        engine, chat = flags.build_engine_options(args), flags.build_chat_options(args)

        async def run_job() -> None:
            async with start_service(
                engine, chat, flags.build_service_options(args, engine, sys.maxsize)
            ) as service:
                await job.run(service)

        if job.is_done:
            if job.output.has_stale_records:
                job.output.compact()
        elif not _run_until_stopped(run_job()):
            raise KeyboardInterrupt
    print(f"{job.num_answered} answered and {job.num_failed} failed, in {args.output}")


def _run_bench(args: argparse.Namespace) -> None:
    package_conflicts.disable_conflicting_packages()
    from ..bench.report import compare_quality, compare_speed
    from ..bench.throughput import Workload

    options = flags.build_weight_options(args)
    if args.text:
        reference = args.reference or args.model
        print(compare_quality(args.model, reference, args.text, args.windows, **options))
    else:
        workload = Workload(args.prompt_tokens, args.context, batch_size=args.batch_size)
        result = compare_speed(
            args.model, workload, args.rounds, args.include_unpatched, {}, **options
        )
        print(result[0])


def _run_quantize(args: argparse.Namespace) -> None:
    package_conflicts.disable_conflicting_packages()
    from ..plugin.checkpoints.save import check_output_directory, save_checkpoint
    from ..plugin.loading import read_model
    from ..plugin.quantization import quantize_model
    from ..plugin.tokenizer_loading import load_pretrained_tokenizer

    check_output_directory(args.output)
    tokenizer = load_pretrained_tokenizer(args.model, trust_remote_code=False)
    options = {"trust_remote_code": False}
    model = read_model(args.model, args.quantization, "auto", options, linears_only=True)
    # For a checkpoint that is quantized already, this checks the bit width.
    quantize_model(model, args.quantization, "auto", linears_only=True)
    save_checkpoint(model, tokenizer, args.output)
    print(f"Wrote {args.output}")


def _run_doctor(args: argparse.Namespace) -> None:
    report = doctor.collect_report()
    print(json.dumps(report, indent=2) if args.json else doctor.format_report(report))
    sys.exit(1 if report["problems"] else 0)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cpullm-ipex", description="Fast language models on a CPU."
    )
    parser.add_argument("--version", action="version", version=metadata.version("cpullm-ipex"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(handler: Any, name: str, usage: str, help_text: str) -> argparse.ArgumentParser:
        usage = f"cpullm-ipex {name} {usage}"
        subparser = subparsers.add_parser(name, help=help_text, description=help_text, usage=usage)
        subparser.set_defaults(handler=handler)
        return subparser

    serve_parser = add_command(
        _run_serve, "serve", "MODEL [options]", "run an OpenAI-compatible server"
    )
    serve_parser.add_argument("model", nargs="?", help=flags.MODEL_HELP)
    for add_flags in (flags.add_http_flags, flags.add_engine_flags, flags.add_service_flags):
        add_flags(serve_parser)

    chat_parser = add_command(_run_chat, "chat", "MODEL [options]", "chat in the terminal")
    chat_parser.add_argument("model", nargs="?", help=flags.MODEL_HELP)
    chat_parser.add_argument("--system-prompt")
    chat_parser.add_argument("--temperature", type=float, help="default: the checkpoint's")
    chat_parser.add_argument(
        "--max-tokens", type=argument_types.parse_positive_int, help="maximum tokens per response"
    )
    flags.add_engine_flags(chat_parser)

    batch_parser = add_command(
        _run_batch, "batch", "INPUT -o OUTPUT [options]", "run a file of requests"
    )
    batch_parser.add_argument(
        "input", nargs="?", type=Path, help="JSON lines in OpenAI's batch format"
    )
    batch_parser.add_argument("-i", "--input-file", type=Path, help=argparse.SUPPRESS)
    batch_parser.add_argument(
        "-o",
        "--output",
        "--output-file",
        type=Path,
        required=True,
        help="if it exists, the batch resumes",
    )
    flags.add_engine_flags(batch_parser)
    flags.add_service_flags(batch_parser)

    quantize_parser = add_command(
        _run_quantize,
        "quantize",
        "MODEL -o DIRECTORY [options]",
        "write a compressed-tensors checkpoint",
    )
    quantize_parser.add_argument("model", help=flags.MODEL_HELP)
    quantize_parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a new or empty directory"
    )
    quantize_parser.add_argument(
        "--quantization", "-q", choices=flags.QUANTIZATIONS, default="int4", help="default: int4"
    )

    doctor_parser = add_command(
        _run_doctor, "doctor", "[--json]", "check this host and this environment"
    )
    doctor_parser.add_argument("--json", action="store_true")

    bench_parser = add_command(_run_bench, "bench", "MODEL [options]", "measure speed or quality")
    bench_parser.add_argument("model", help=flags.MODEL_HELP)
    flags.add_weight_flags(bench_parser)
    for flag, default, help_text in (
        ("--prompt-tokens", 512, "length of the prefill"),
        ("--context", 16, "length of a sequence when decoding starts"),
        ("--batch-size", 16, "sequences in the batch"),
        ("--rounds", 3, "runs to take the median of"),
        ("--windows", 16, "maximum number of 512-token windows from --text"),
    ):
        bench_parser.add_argument(
            flag,
            type=argument_types.parse_positive_int,
            default=default,
            help=f"{help_text} (default: {default})",
        )
    bench_parser.add_argument(
        "--no-stock",
        dest="include_unpatched",
        action="store_false",
        help="skip the unpatched transformers model, which is slow",
    )
    bench_parser.add_argument(
        "--text", type=Path, help="report KL divergence and perplexity on this UTF-8 file instead"
    )
    bench_parser.add_argument("--reference", help="the float model for --text (default: MODEL)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cpullm_ipex").setLevel(logging.INFO)
    arguments = sys.argv[1:] if argv is None else argv
    # vLLM also takes underscores in a flag's name.
    arguments = [
        re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), argument)
        for argument in arguments
    ]
    args = build_parser().parse_args(arguments)
    try:
        args.handler(args)
    except (OSError, RuntimeError, ValueError, MemoryError, ImportError) as error:
        is_package_error = type(error).__module__.startswith("cpullm_ipex")
        sys.exit(f"cpullm-ipex: {error if is_package_error else format_load_error(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
