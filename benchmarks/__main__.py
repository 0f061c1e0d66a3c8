"""Times every feature that needs no download or data. Its argument seeds the shapes."""

import argparse

from benchmarks import attention, features, forms, matmul, scaling, training

if __name__ == "__main__":  # `scaling` starts processes, which import this module.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="0")
    seed = ["--seed", parser.parse_args().seed]
    matmul.main(seed)
    forms.main(seed)
    attention.main(seed)
    features.main(seed)
    training.main([])
    scaling.main([])
