"""What differs between kinds of workload. `workload.kind_part` loads these modules of each package:

tir        the module that spaces are traced on, and how a program is compiled   spaces.base.Tir
spaces     `SPACES`, the built-in design spaces
checks     operands, references and verdicts on a device                         measure.harness.open_harness
baselines  what its kernels are raced against                                    baselines.Baselines
features   `workload_features` for the cost model, `HAS_PRIOR`, and the roofline's `multiplied_type`
"""
