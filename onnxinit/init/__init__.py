"""From the verdicts to fresh values: select, plan, fit to a run, quantize and fill."""
