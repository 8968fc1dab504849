"""Print the CPU tables of docs/measurements/performance.md. Run nothing else meanwhile.

pip install --no-deps tangermeme
python -m benchmarks.speed [TABLE ...] [--only TEXT]
"""

import argparse

import torch

from benchmarks.speed import batches, commands, memory, other_methods, precision, single_image
from benchmarks.speed.timing import print_table

TABLES = {
    "image": single_image,
    "batches": batches,
    "commands": commands,
    "memory": memory,
    "precision": precision,
    "methods": other_methods,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)}")
parser.add_argument("--only", default="", help="time only the rows whose name has this text")
parser.add_argument("--no-peers", action="store_true", help="leave out the peers' columns")
parser.add_argument("--random-weights", action="store_true", help="download no weights")
options = parser.parse_args()
if unknown := set(options.tables) - set(TABLES):
    parser.error(f"there is no table {min(unknown)!r}. Use {', '.join(TABLES)}.")

hardware = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
print(f"torch {torch.__version__}, {hardware}\n")
# A process that has not yet freed a large block spends much of its time asking for memory.
# Without this, whoever ran first would be the slower for it.
torch.empty(33_000_000, dtype=torch.uint8)
for name in options.tables or TABLES:
    print_table(TABLES[name].generate_rows(options))
