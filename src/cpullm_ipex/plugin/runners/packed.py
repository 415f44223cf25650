"""The runner for depth "layers": the model's `forward` on one row of packed tokens."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...attention.metadata import AttentionMetadata
from ...attention.paged import AttentionParams
from ...engine.runner import ModelDimensions, ModelInput, PagedModelRunner
from ...engine.scheduling.scheduler import SchedulerConfig
from ..fallback import UnsupportedError
from ..lowering.verification import check_runner, compute_reference_logits, get_logits_tolerance
from ..model_config import get_sliding_window
from ..modules.attention import PAGED_ATTENTION_KWARG, ConfigView, is_attention, run_paged_attention
from ..quantization import get_stored_bytes


class PackedModelRunner(PagedModelRunner):
    def __init__(
        self, model: Any, dimensions: ModelDimensions, scheduler_config: SchedulerConfig
    ) -> None:
        super().__init__(
            dimensions, scheduler_config, sum(map(get_stored_bytes, model.parameters()))
        )
        self._model = model
        config = model.config.get_text_config(decoder=True)
        self._sliding_windows = [
            get_sliding_window(config, layer_index)
            for layer_index in range(self.dimensions.num_layers)
        ]
        if not any(
            is_attention(module) and isinstance(module.config, ConfigView)
            for module in model.modules()
        ):
            raise UnsupportedError("the model's attention function cannot be replaced")
        tolerance = get_logits_tolerance(model, dimensions.kv_dtype == torch.int8)
        check_runner(self, compute_reference_logits(model, self.dimensions.vocab_size), tolerance)

    def run(self, model_input: ModelInput) -> NDArray[np.float32]:
        scheduler_config = self.scheduler_config
        queries_per_kv = self.dimensions.num_heads // self.dimensions.num_kv_heads
        self._attention_metadata = AttentionMetadata(
            len(model_input.token_ids),
            len(model_input.chunks),
            scheduler_config.num_blocks,
            scheduler_config.max_model_len,
            queries_per_kv,
        )
        self._attention_metadata.set_chunks(model_input.chunks)
        with torch.inference_mode():
            output = self._model(
                input_ids=torch.tensor([model_input.token_ids]),
                position_ids=torch.tensor([model_input.positions]),
                attention_mask=torch.zeros(1, 1, 1, 1),  # 4D, so that the model builds no mask
                logits_to_keep=torch.tensor(model_input.logits_indices, dtype=torch.int64),
                use_cache=False,
                return_dict=True,
                **{PAGED_ATTENTION_KWARG: self._run_attention},
            )
        return output.logits[0].float().numpy()

    def _run_attention(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        window = self._sliding_windows[module.layer_idx]
        if (
            window != options.get("sliding_window")
            and (window or 0) < self.scheduler_config.max_model_len
        ):
            raise UnsupportedError(
                f"layer {module.layer_idx} has sliding_window={options.get('sliding_window')}, "
                f"but the model's config specifies {window}"
            )
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        attention_params = AttentionParams(
            scale, window, options.get("softcap"), options.get("s_aux")
        )
        cache = self.cache.layers[module.layer_idx]
        return run_paged_attention(
            module.config.backend,
            cache,
            self._attention_metadata,
            attention_params,
            query,
            key,
            value,
        )
