"""HDF5, with netCDF-4 and MATLAB 7.3."""
