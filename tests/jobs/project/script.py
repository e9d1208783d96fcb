"""The run of line.yaml, with its Task in `__main__`."""

import sys

from tasks import Line

from elastic import ElasticTrainer
from elastic.config import load_config


class Mine(Line):
    pass


result = ElasticTrainer(Mine(), load_config("line.yaml", sys.argv[1:])).fit()
print(f"Ended at step {result.metrics['step']}")
