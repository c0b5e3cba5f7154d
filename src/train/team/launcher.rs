//! Finds out from the environment whether this process is one of several.

use crate::error::{Error, Result};

pub struct Launch {
    launcher: &'static str,
    pub processes: usize,
}

impl std::fmt::Display for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} started {} processes", self.launcher, self.processes)
    }
}

pub fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Launch>> {
    // Not SLURM_NTASKS: a batch script has that too, and runs once.
    let signs =
        [("mpirun", "OMPI_COMM_WORLD_SIZE"), ("srun", "SLURM_STEP_NUM_TASKS"), ("mpiexec", "PMI_SIZE")];
    let count = |name: &str| variable(name)?.parse::<usize>().ok();
    let launch =
        signs.into_iter().find_map(|(launcher, name)| Some(Launch { launcher, processes: count(name)? }));
    match (launch.filter(|launch| launch.processes > 1), count("WORLD_SIZE")) {
        (None, Some(processes @ 2..)) if variable("LOCAL_RANK").is_some() => Err(Error::input(
            format!(
                "{}, which cannot train together",
                Launch { launcher: "a launcher for PyTorch", processes }
            ),
            "run `peft train` by itself, which uses all of a machine's GPUs, or under `mpirun` or `srun`",
        )),
        (launch, _) => Ok(launch),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launchers_are_told_from_batch_scripts() {
        let processes = |set: &[(&str, &str)]| {
            let variable =
                |name: &str| set.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string());
            detect(variable).map(|launch| launch.map_or(1, |launch| launch.processes)).ok()
        };
        assert_eq!(processes(&[("SLURM_NTASKS", "8")]), Some(1));
        assert_eq!(processes(&[("SLURM_STEP_NUM_TASKS", "8")]), Some(8));
        // mpirun starts its own daemons through srun.
        assert_eq!(processes(&[("SLURM_STEP_NUM_TASKS", "2"), ("OMPI_COMM_WORLD_SIZE", "16")]), Some(16));
        assert_eq!(processes(&[("SLURM_STEP_NUM_TASKS", "2"), ("OMPI_COMM_WORLD_SIZE", "1")]), Some(1));
        assert_eq!(processes(&[("WORLD_SIZE", "2"), ("LOCAL_RANK", "0")]), None);
    }
}
