"""Log MFU in a training loop: trace the step once, then give each measured time to the estimate.

python -m examples.log_mfu
"""

import time

import torch
import torch.nn.functional as F

import tracer
from models.llama import Llama, LlamaConfig

BATCH_SIZE, SEQ_LEN, STEPS = 4, 128, 5

if torch.cuda.is_available():
    where, dtype, device = "cuda", torch.bfloat16, torch.cuda.get_device_name()
else:  # put your own processor's figures here
    where, dtype = "cpu", torch.float32
    device = tracer.Device("my-cpu", memory_gb=16, bandwidth_gb_s=50, tflops={"fp32": 0.5, "bf16": 0.5})

config = LlamaConfig(vocab_size=1024, layers=4, width=256, mlp_width=704)
model = Llama(config).to(where, dtype)
optimizer = torch.optim.AdamW(model.parameters())

# The trace runs on the meta device, and leaves the model as it was.
estimate = tracer.trace(model, SEQ_LEN, batch_size=BATCH_SIZE, mode="train").on(device)

for step in range(STEPS):
    tokens = torch.randint(config.vocab_size, (BATCH_SIZE, SEQ_LEN + 1), device=where)
    start = time.perf_counter()
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = loss.item()  # waits for the device, so the clock covers the whole step
    reading = estimate.reading(time.perf_counter() - start)
    print(f"step {step}  loss {value:.2f}  {reading}")

print(reading.meaning)
