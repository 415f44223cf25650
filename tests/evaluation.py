"""Small local lm-eval tasks that cover both request types: log-likelihood and generation."""

import json

import lm_eval
from lm_eval.tasks import TaskManager

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Laos": "Vientiane",
}


def run_evaluation(directory, model, **options):
    """Return the scores, the log-likelihood of every choice, and every generated answer."""
    rows = [
        {"country": country, "capital": f" {city}", "index": index}
        for index, (country, city) in enumerate(CAPITALS.items())
    ]
    (data_path := directory / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common_config = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choice_task = {"task": "choose", "output_type": "multiple_choice", "doc_to_target": "index"}
    choice_task |= {"doc_to_choice": list(CAPITALS.values()), "metric_list": [{"metric": "acc"}]}
    generation_task = {"task": "write", "output_type": "generate_until", "doc_to_target": "capital"}
    generation_task |= {
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False}
    }
    generation_task |= {"metric_list": [{"metric": "exact_match"}]}
    evaluation = lm_eval.simple_evaluate(
        model,
        tasks=[common_config | choice_task, common_config | generation_task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
        **options,
    )
    results, samples = evaluation["results"], evaluation["samples"]
    return (
        (results["choose"]["acc,none"], results["write"]["exact_match,none"]),
        [pair[0] for sample in samples["choose"] for pair in sample["filtered_resps"]],
        [sample["filtered_resps"][0] for sample in samples["write"]],
    )
