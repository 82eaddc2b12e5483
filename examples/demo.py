"""Predict each day's highest temperature at six US airports, from the date, the night's low and the rainfall.

The table is FiveThirtyEight's U.S. Weather History (CC BY 4.0), as shipped in bokeh-sampledata. Its
`actual_mean_temp` is computed from the highest temperature, so it would give the answer away and is not used.
"""

import shlex
import sys

from torchmtl.cli import main

try:
    from bokeh_sampledata.airport_weather import csv_path
except ImportError:
    sys.exit('The demo needs bokeh-sampledata. Run `pip install ".[demo]"` in the torchmtl folder.')

features = ["date", "actual_min_temp", "actual_precipitation"]
arguments = ["fit", str(csv_path), "--target", "actual_max_temp", "--task", "airport", "--features", *features]
arguments += ["--out", "runs/demo"]
print(f"$ torchmtl {shlex.join(arguments)}\n")
sys.exit(main(arguments))
