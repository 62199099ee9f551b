"""Choose the back end of a transformers model: on our cache if a check shows the same result, or else on its own."""

import logging
from typing import Any

import numpy as np
import torch

from modules.backends.contract import Backend, BatchItem
from modules.backends.general.checks import PROBE, error, probe_logits, tolerance
from modules.backends.general.paged_network import PagedNetwork, UnsupportedLayerError
from modules.backends.general.transformers_backend import TransformersBackend
from modules.backends.tuned import TunedBackend
from modules.core.load_options import LoadOptions
from modules.errors import describe
from modules.kernels.ops import Ops
from modules.kernels.plans import HostArray
from modules.weights.layer_sizes import active_weights

logger = logging.getLogger(__name__)


def general_backend(
    model: Any, ops: Ops[HostArray], description: str, options: LoadOptions, weight_count: int, files: str
) -> Backend:
    """Return a back end for a loaded model. `files` is the fingerprint of what it was loaded from."""
    is_rounded = ops.cache_type != "float32" or options.weights != "exact"
    is_here = all(each.device.type == "cpu" for each in model.parameters()) and not model.config.is_encoder_decoder
    if is_here and model.dtype == torch.float32:
        try:
            backend = _paged(
                model, ops, options, active_weights(model.config.get_text_config(), weight_count), is_rounded
            )
        except Exception as failure:  # a model's code may fail in any way without its own cache
            logger.debug("The model keeps transformers' own cache: %s", describe(failure))
        else:
            backend.path, backend.description = "general", description.replace(" (", ", batched (", 1)
            backend.name_caches(files)
            return backend
    return TransformersBackend(model, description, options, is_rounded and is_here)


def _paged(model: Any, ops: Ops[HostArray], options: LoadOptions, weight_count: int, is_rounded: bool) -> TunedBackend:
    network = PagedNetwork(model, ops)
    expected, allowed = probe_logits(model)[2:], tolerance(model, is_rounded)
    with network:
        network.find_caches()
        backend = TunedBackend(network, weight_count, "", options, is_quantised=True)
        cache, other = backend.open(), backend.open()
        found = backend.forward([BatchItem(other, PROBE[3:], 0), BatchItem(cache, PROBE[:3], 1)])[1:]
        found += [backend.forward([BatchItem(cache, [token], 1)])[0] for token in PROBE[3:]]
        for each in (cache, other):
            backend.free(each)
        if not error(np.concatenate(found), expected) < allowed:
            raise UnsupportedLayerError("its logits differ")
    return backend
