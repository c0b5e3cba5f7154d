"""Parts of the benchmarks, and the PyTorch trainer that they compare with."""
