"""Write reflections.mtz and .csv: simulated amplitudes of one small crystal, and a model of it."""

from pathlib import Path

import gemmi
import numpy as np

HERE = Path(__file__).parent
GROUP = gemmi.SpaceGroup("P 21 21 21")
CELL = gemmi.UnitCell(14, 19, 23, 90, 90, 90)
LABELS = {"FreeR_flag": "I", "FP": "F", "SIGFP": "Q", "FC": "F"}
SIGMA_A = 0.95


def main() -> None:
    rng = np.random.default_rng(0)
    hkl = gemmi.make_miller_array(CELL, GROUP, 2.3)
    d = CELL.calculate_d_array(hkl)
    operations = GROUP.operations()
    centric = operations.centric_flag_array(hkl)
    epsilon = operations.epsilon_factor_without_centering_array(hkl)
    spread = 200 * np.exp(-5 / d**2) * np.sqrt(epsilon)
    real, imaginary = rng.normal(size=(2, 2, len(d)))
    model, error = spread * np.where(centric, real, (real + 1j * imaginary) / np.sqrt(2))
    true = np.abs(SIGMA_A * model + np.sqrt(1 - SIGMA_A**2) * error)
    sigma = 8 + 0.05 * true
    free_flags = rng.integers(0, 10, len(d))
    observed = np.abs(rng.normal(true, sigma))
    rows = np.c_[hkl, free_flags, observed, sigma, np.abs(model)].round(2)

    mtz = gemmi.Mtz(with_base=True)
    mtz.spacegroup = GROUP
    mtz.title = "Simulated reflections"
    mtz.set_cell_for_all(CELL)
    mtz.add_dataset("simulated")
    for label, kind in LABELS.items():
        mtz.add_column(label, kind)
    mtz.set_data(rows.astype(np.float32))
    mtz.write_to_file(str(HERE / "reflections.mtz"))
    header = ",".join(["h", "k", "l", *LABELS, "centric", "d"])
    np.savetxt(
        HERE / "reflections.csv",
        np.c_[rows, centric, d.round(4)],
        "%g",
        ",",
        header=header,
        comments="",
    )


if __name__ == "__main__":
    main()
