"""Where a model's FLOPs go, layer by layer, saved as files to share.

python examples/per_layer_report.py [FOLDER]
"""

import sys
from pathlib import Path

import tracer

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")

t = tracer.trace("gemma-2-9b", 8192)  # every other layer has a window of 4,096
print(t, end="\n\n")

print(t.ops("model.layers.0.mlp"), end="\n\n")
print(f"The MLP is {t['model.layers.0.mlp'].flops / t['model.layers.0'].flops:.0%} of the first layer.")

for name in ("gemma-2-9b.html", "gemma-2-9b.csv"):
    t.save(folder / name)
    print(f"Wrote {folder / name}")
