"""How often does the global search find the patient?

Each trial cuts the CBCT to between half and all of its length, turns it by up to 10 degrees about
a random axis, and moves it by up to 500 mm along each. It is recovered if the matching points end
within 2 mm, on average, of as near as any rigid map can bring them.
"""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.cases import given_or_phantoms, parser
from couchside.dicom.folders import read_folder
from couchside.dicom.inputs import read_cbct, read_plan
from couchside.geometry import Grid, Volume, apply_affine
from couchside.registration.images import prepare_scan
from couchside.registration.rigid import register_rigidly
from couchside.registration.transform import rigid_matrix


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--trials", type=int, default=25, help="per case")
    options = arguments.parse_args()
    rng, cpu, excesses = np.random.default_rng(0), torch.device("cpu"), []
    for case in given_or_phantoms(options.cases):
        plan = prepare_scan(read_plan(read_folder(case / "plan")).ct.volume, cpu, "planning CT")
        cbct, motion = read_cbct(read_folder(case / "cbct")).volume, np.load(case / "motion.npz")
        heights = cbct.grid.to_index(motion["cbct"])[:, 2]
        for _ in range(options.trials):
            slices = int(cbct.grid.shape[0] * rng.uniform(0.5, 1))
            first = int(rng.integers(cbct.grid.shape[0] - slices + 1))
            box = slice(first, first + slices), *(slice(0, n) for n in cbct.grid.shape[1:])
            axis = Rotation.random(rng=rng).apply([1, 0, 0])
            move = rigid_matrix(
                np.radians(rng.uniform(0, 10)) * axis, rng.uniform(-500, 500, 3), cbct.grid.centre
            )
            cut = cbct.grid.crop(box)
            scan = prepare_scan(Volume(cbct.array[box], Grid(cut.shape, move @ cut.affine)), cpu, "CBCT")
            kept = (heights >= first) & (heights < first + slices)
            here, there = apply_affine(move, motion["cbct"][kept]), motion["plan"][kept]
            found = np.linalg.norm(apply_affine(register_rigidly(scan, plan), here) - there, axis=1).mean()
            here, there = here - here.mean(0), there - there.mean(0)
            best = np.linalg.norm(Rotation.align_vectors(there, here)[0].apply(here) - there, axis=1).mean()
            excesses.append(found - best)
        print(f"{case.name}: worst excess {max(excesses[-options.trials :]):.2f} mm", flush=True)
    print(f"recovered {sum(excess < 2 for excess in excesses)} of {len(excesses)}")


if __name__ == "__main__":
    main()
