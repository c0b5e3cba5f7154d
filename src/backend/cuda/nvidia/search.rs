//! The places where NVIDIA's libraries may be, and the command that installs them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use super::library::files_starting;
use crate::files::shell_word;

fn path_variable(name: &str) -> Option<PathBuf> {
    crate::env::variable(name).map(PathBuf::from)
}

/// The driver comes with the system. These folders are those of WSL, of Kubernetes and of NixOS.
pub fn driver_candidates() -> Vec<PathBuf> {
    let folders = ["", "/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", "/run/opengl-driver/lib"];
    folders.iter().map(|folder| Path::new(folder).join("libcuda.so.1")).collect()
}

/// The paths to try for a library of CUDA `major`, in order. One is the bare name, for the system's loader.
pub fn candidates(file: &str, major: u32) -> impl Iterator<Item = PathBuf> + use<> {
    // Our own folder comes first, so that the install command fixes whatever else the machine has.
    let mut folders = wheel_folders(&install_folder(major));
    for home in ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path_variable) {
        folders.extend([home.join("lib64"), home.join("lib")]);
    }
    folders.push(PathBuf::new());
    folders.extend(path_variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")));
    // Python is started only if the search comes this far.
    let pythons =
        std::iter::once(()).flat_map(|()| PYTHON_PATH.iter().flat_map(|folder| wheel_folders(folder)));
    let toolkits =
        ["/usr/local", "/opt"].into_iter().flat_map(|parent| files_starting(Path::new(parent), "cuda"));
    let file = file.to_owned();
    let folders = folders.into_iter().chain(pythons).chain(toolkits.map(|toolkit| toolkit.join("lib64")));
    folders.map(move |folder| folder.join(&file))
}

/// Where the `python3` on `PATH` finds its packages.
static PYTHON_PATH: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null()).stderr(Stdio::null());
    let printed = python.output().map(|output| output.stdout).unwrap_or_default();
    let folders = String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect::<Vec<_>>();
    // Python lists the current folder too, and no library may be loaded from there.
    folders.into_iter().filter(|folder| folder.is_absolute()).collect()
});

/// The wheels of CUDA 12 have a folder each under `nvidia/`, and those of CUDA 13 share one.
fn wheel_folders(packages: &Path) -> Vec<PathBuf> {
    files_starting(&packages.join("nvidia"), "").into_iter().map(|package| package.join("lib")).collect()
}

fn install_folder(major: u32) -> PathBuf {
    let in_home = || std::env::home_dir().unwrap_or_else(|| "/".into()).join(".local/share");
    path_variable("XDG_DATA_HOME").unwrap_or_else(in_home).join(format!("peft/cuda-{major}"))
}

/// It installs NVRTC, cuBLAS and NCCL. With `--target`, pip needs no root and changes no Python environment.
pub fn install_command(major: u32) -> String {
    let packages = match major {
        12 => "'nvidia-cuda-nvrtc-cu12==12.8.*' 'nvidia-cublas-cu12==12.8.*' nvidia-nccl-cu12",
        _ => "'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.0.*' nvidia-nccl-cu13",
    };
    format!("python3 -m pip install --upgrade --target {} {packages}", shell_word(install_folder(major)))
}
