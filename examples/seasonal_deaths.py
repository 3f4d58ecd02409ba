"""Daily deaths in Los Angeles in the 1970s, by season and temperature. Needs the package astsa."""

import pandas as pd
from astsa.utils import get_df

import shapeform as sf

days = get_df("lap.xts").rename(columns={"Tmort": "deaths", "Temp": "fahrenheit"})
days["date"] = pd.to_datetime(days.Date)
season, trend = "spline(cyclic(date, '365.25 days'))", "spline(date, knots=8)"
res = sf.fit(f"deaths ~ {season} + {trend} + spline(fahrenheit, convex)", days, loss="negbin")
print(res.summary())
print(res.turning_points("fahrenheit"))  # the temperature with the fewest deaths
res.plot().savefig("seasonal_deaths.png", dpi=90)
