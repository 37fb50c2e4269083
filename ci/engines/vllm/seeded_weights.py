"""A worker extension, which each rank imports before it builds the model. Dummy weights are then seeded ones."""

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from ci.models import seeded

seeded.share_experts(UnquantizedFusedMoEMethod)
DummyModelLoader.load_weights = lambda loader, model, config: seeded.draw_weights(model)


class Extension:
    pass
