//! Whatever goes wrong with a request, the run is the clean run, or it stops.
