"""The names of what --audit writes into a run's folder, and the verifier reads."""

STEPS = "audit.jsonl"
GRADIENT = "audit_gradient.safetensors"
OPS = "audit_ops.json"
