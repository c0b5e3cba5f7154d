//! What Linux tells about a machine's GPUs without CUDA, for a build or a machine that lacks it.

use std::fs;
use std::path::{Path, PathBuf};

const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";
/// What a CUDA build links to, besides the driver's `libcuda`.
const LIBRARIES: [&str; 5] = ["libcudart", "libnvrtc", "libcublas", "libcublasLt", "libcurand"];

#[derive(Debug, PartialEq, Eq, serde::Serialize)]
pub struct Survey {
    pub has_nvidia_card: bool,
    pub has_amd_card: bool,
    /// The kernel module's version.
    pub driver: Option<String>,
    pub missing_libraries: Vec<&'static str>,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn has_card(root: &Path, vendor: &str) -> bool {
    entries(&root.join("sys/bus/pci/devices")).any(|device| {
        let read = |name| fs::read_to_string(device.join(name)).unwrap_or_default();
        // Class 3 is display controllers.
        read("vendor").trim() == vendor && read("class").starts_with("0x03")
    })
}

fn has_nvidia_card_in(root: &Path) -> bool {
    // Sandboxes and WSL hide the PCI bus.
    let signs = ["dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"];
    signs.iter().any(|sign| root.join(sign).exists()) || has_card(root, NVIDIA)
}

pub fn has_nvidia_card() -> bool {
    has_nvidia_card_in(Path::new("/"))
}

impl Survey {
    pub fn take() -> Self {
        let searched = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        Self::of(Path::new("/"), &std::env::split_paths(&searched).collect::<Vec<_>>())
    }

    fn of(root: &Path, library_path: &[PathBuf]) -> Self {
        let read =
            |name| String::from_utf8_lossy(&fs::read(root.join(name)).unwrap_or_default()).into_owned();
        // The loader's cache holds its libraries' names as plain text.
        let mut names = read("etc/ld.so.cache");
        names.extend(
            library_path.iter().flat_map(|folder| entries(folder)).map(|path| path.display().to_string()),
        );
        let is_version =
            |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
        let on_wsl = root.join("usr/lib/wsl/lib/libcuda.so.1").exists().then(|| "of Windows".to_owned());
        Self {
            has_nvidia_card: has_nvidia_card_in(root),
            has_amd_card: has_card(root, AMD),
            driver: read("proc/driver/nvidia/version")
                .split_whitespace()
                .find(is_version)
                .map(str::to_owned)
                .or(on_wsl),
            missing_libraries: LIBRARIES
                .into_iter()
                .filter(|name| !names.contains(&format!("{name}.so")))
                .collect(),
        }
    }

    /// What stands between a build without CUDA and the machine's GPUs, in the order to mend it.
    pub fn remedies(&self) -> Vec<String> {
        let libraries = format!(
            "the loader does not find {}: install the CUDA toolkit, and add its lib64 folder to LD_LIBRARY_PATH",
            self.missing_libraries.join(", ")
        );
        let build = format!("this build of peft cannot use the NVIDIA GPU: {}", super::HOW_TO_BUILD);
        let driver =
            "NVIDIA's driver is not loaded: install it from your distribution, and restart the machine";
        let remedies = [
            (self.has_nvidia_card && self.driver.is_none(), driver.to_owned()),
            (self.has_nvidia_card && !self.missing_libraries.is_empty(), libraries),
            (self.has_nvidia_card, build),
            (self.has_amd_card, "AMD GPUs are not supported yet; the CPU is used".to_owned()),
        ];
        remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_part_has_its_remedy() {
        let root = tempfile::tempdir().unwrap();
        let add = |name: &str, text: &str| {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        };
        let survey = || Survey::of(root.path(), &[root.path().join("toolkit")]);
        let beginnings =
            || survey().remedies().iter().map(|remedy| remedy[..10].to_owned()).collect::<Vec<_>>();
        add("sys/bus/pci/devices/0/vendor", "0x10de\n");
        add("sys/bus/pci/devices/0/class", "0x040300\n");
        assert!(beginnings().is_empty(), "a sound card is no GPU");
        add("sys/bus/pci/devices/0/class", "0x030200\n");
        assert_eq!(beginnings(), ["NVIDIA's d", "the loader", "this build"]);
        add(
            "proc/driver/nvidia/version",
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27",
        );
        add("etc/ld.so.cache", "\0libcudart.so.13\0libcublasLt.so.13\0libcurand.so.10\0");
        add("toolkit/libnvrtc.so.13", "");
        assert_eq!(
            (survey().driver.unwrap(), survey().missing_libraries),
            ("580.65.06".into(), vec!["libcublas"])
        );
        add("toolkit/libcublas.so.13", "");
        assert_eq!(beginnings(), ["this build"]);
    }
}
