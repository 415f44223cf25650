"""A command line and an environment that were written for vLLM."""

import copy
import json
import shutil
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from servers import start_server, wait_until
from support import build_tiny_model

from cpullm_ipex.cli.argument_types import parse_size
from cpullm_ipex.cli.main import main

PROMPT = list(range(5, 45))
ADAPTERS = {
    "one": {"r": 4, "target_modules": ["q_proj", "up_proj"]},
    "two": {
        "r": 9,
        "target_modules": "all-linear",
        "use_rslora": True,
        "alpha_pattern": {"v_proj": 3},
    },
}


def test_vllm_flags_serve_mixed_adapter_batch(tiny, tmp_path):
    models = {"base": build_tiny_model(vocab_size=49152)}
    for name, config in ADAPTERS.items():
        config = peft.LoraConfig(**config, init_lora_weights=False)
        models[name] = peft.get_peft_model(copy.deepcopy(models["base"]), config).eval()
        models[name].save_pretrained(tmp_path / name)
    ids = torch.tensor([PROMPT])
    expected = {
        n: m.generate(input_ids=ids, max_new_tokens=200)[0, 40:].tolist() for n, m in models.items()
    }
    assert len({tuple(tokens) for tokens in expected.values()}) == 3
    (template := tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbfsay\r\n{{ messages[0].content }}")
    flags = "--dtype=float --max_model_len 1k --max-num-seqs 8 --served-model-name base alias"
    flags += (
        " --enforce-eager --swap-space 0 --enable-auto-tool-choice --tool-call-parser hermes -tp 1"
    )
    flags += f" --enable-lora --lora-modules one={tmp_path}/one two={tmp_path}/two"
    flags += f" --device cpu --chat-template {template}"
    env = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_SGL_KERNEL": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "all",
    }
    with start_server(f"--model={tiny}", *flags.split(), env=env) as server:
        for ignored in ("--enforce-eager", "--swap-space", "VLLM_CPU_SGL_KERNEL"):
            assert server.log.count(f"{ignored} has no meaning here") == 1
        listed_models = server.request_json("/v1/models")["data"]
        assert [(m["id"], m["max_model_len"]) for m in listed_models] == [
            (n, 1000) for n in ("base", "alias", *ADAPTERS)
        ]

        def tokens(name):
            body = {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 200, "n": 2}
            reply = server.request_json(
                "/v1/completions", body | {"return_token_ids": True, "ignore_eos": True}
            )
            return reply["choices"][1]["token_ids"]

        with ThreadPoolExecutor(3) as pool:
            for _ in range(2):  # the second time from each one's own cached prefix
                assert dict(zip(models, pool.map(tokens, models), strict=True)) == expected
        chat = {
            "messages": [{"role": "user", "content": "hi"}],
            "max_tokens": 1,
            "return_prompt_text": True,
        }
        assert server.request_json("/v1/chat/completions", chat)["prompt_text"] == "say\nhi"


@pytest.mark.skipif(not shutil.which("openssl"), reason="there is no openssl to make a certificate")
def test_tls_server_requires_key_from_environment(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    flags = ("--ssl-keyfile", key, "--ssl-certfile", certificate)
    with start_server(tiny, *flags, env={"VLLM_API_KEY": "secret"}, wait=False) as server:
        wait_until(lambda: "Ready: " in server.log)
        url, context = (
            f"https://127.0.0.1:{server.port}/v1/models",
            ssl.create_default_context(cafile=certificate),
        )
        request = urllib.request.Request(url, headers={"Authorization": "Bearer secret"})
        assert json.load(urllib.request.urlopen(request, context=context))["data"]
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url, context=context)
        assert "secret" not in server.log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("m --disable-sliding-window", "--disable-sliding-window is not supported"),
        ("m --kv-cache-dtype fp8", "--kv-cache-dtype"),
        ("m --device cuda", "--device"),
        ("m --model other", "specify exactly one model"),
        ("m --api-key=", "--api-key is empty"),
        ("m --chat-template absent.jinja", "absent.jinja"),
        ("m --chat-template {%if%}", "--chat-template, line 1"),
        ('m --override-generation-config {"top_p":7}', "top_p must be"),
        ("m --lora-modules m=directory", "names both"),
        ("m --ssl-keyfile key.pem", "need --ssl-certfile"),
    ],
)
def test_unsupported_flag_is_refused_by_name(flags, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["serve", *flags.split()])
    assert message in f"{exit_info.value} {capsys.readouterr().err}"


def test_size_argument_parses_units():
    assert list(map(parse_size, ["7", "8k", "8K", "1.5G", "1GiB", "auto"])) == [
        7,
        8000,
        8192,
        3 << 29,
        1 << 30,
        None,
    ]
