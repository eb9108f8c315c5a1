"""Save, load and export checkpoints, as safetensors and JSON.

Tensors are stored under the unwrapped model's state-dict keys, each chunk with its offsets in the full tensor,
so any layout can load what any other saved. `save` writes a checkpoint, `folder` finds and verifies one,
`weights` loads weights into a model, and `export` writes unsharded weights.
"""
