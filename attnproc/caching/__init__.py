"""The step cache: it runs the model on some steps only, forecasts the others, and corrects the forecasts' error.

`controller` decides for each forward. It takes the planned steps from `schedule`, asks `input_monitor` whether the
inputs continue those of the previous step, and asks a `sampler.SamplerModel` how the sampler uses a prediction.
"""
