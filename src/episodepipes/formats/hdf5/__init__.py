"""HDF5 files, with the conventions of robomimic, ALOHA and Minari."""
