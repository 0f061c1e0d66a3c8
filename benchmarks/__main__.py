"""Times every feature that needs no download or data. Its argument seeds the shapes."""

import argparse

from benchmarks import features, matmul, training

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", default="0")
seed = ["--seed", parser.parse_args().seed]
matmul.main(seed)
features.main(seed)
training.main([])
