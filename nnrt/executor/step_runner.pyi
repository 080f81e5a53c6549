import numpy as np

class StepRunner:
    def run_phase(self, registers: np.ndarray, is_launch: bool) -> None: ...
