"""Has an older Orbax save one tree in each of its ways. Run it once under each release.

pip install --no-deps orbax-checkpoint==0.4.8 nest_asyncio    # and then 0.6.4
python tests/checkpoints/older_orbax/make.py
"""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

TREE = {"dense": {"kernel": np.full((4, 4), 0.5, "f4"), "bias": np.zeros(4, "f4")}, "step": 7}
WAYS = {
    "0.4.8": {
        "aggregated": dict(use_ocdbt=True),
        "no_metadata": dict(use_ocdbt=False, write_tree_metadata=False),
        "no_metadata_ocdbt": dict(use_ocdbt=True, write_tree_metadata=False),
    },
    "0.6.4": {
        "zarr2": dict(use_ocdbt=True),
        "zarr3": dict(use_ocdbt=False, use_zarr3=True),
        "zarr3_ocdbt": dict(use_ocdbt=True, use_zarr3=True),
    },
}


def main():
    # These releases name things that JAX has since removed, and that NumPy arrays do not need.
    jax.tree_map, jax.sharding.PositionalSharding, jax.sharding.GSPMDSharding = (
        jax.tree.map,
        *[type("Gone", (), {})] * 2,
    )
    import orbax.checkpoint as ocp

    with tempfile.TemporaryDirectory() as scratch:
        for name, options in WAYS[ocp.__version__].items():
            arguments = {}
            if ocp.__version__ == "0.4.8":  # Small arrays could go into one msgpack file.
                is_small = lambda x: ocp.SaveArgs(aggregate=np.size(x) < 5)
                arguments["save_args"] = jax.tree.map(is_small, TREE)
            checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
            checkpointer.save(Path(scratch, name), TREE, **arguments)
        shutil.make_archive(Path(__file__).with_name(ocp.__version__), "zip", scratch)


if __name__ == "__main__":
    main()
