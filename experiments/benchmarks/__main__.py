import sys

from experiments.benchmarks.command import main

sys.exit(main())
