//! Devices and amounts of memory, as a recipe names them.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub enum DeviceName {
    Cuda(usize),
    Cpu(usize),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a whole number")]
enum Written {
    Number(u64),
    Text(String),
}

impl Written {
    fn text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.trim().to_lowercase(),
        }
    }
}

impl TryFrom<Written> for DeviceName {
    type Error = &'static str;

    /// A bare number is a GPU, as in Hugging Face's maps.
    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let text = written.text();
        let (kind, index) = match text.split_once(':') {
            Some(parts) => parts,
            None if text.starts_with(|c: char| c.is_ascii_digit()) => ("cuda", &*text),
            None => (&*text, "0"),
        };
        match (kind, index.parse::<u8>()) {
            ("cpu", Ok(index)) => Ok(Self::Cpu(index.into())),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index.into())),
            _ => Err("expected a device such as \"cpu\" or \"cuda:0\""),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(index) => write!(f, "cpu:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub enum DeviceMap {
    #[default]
    Auto,
    One(DeviceName),
}

impl TryFrom<Written> for DeviceMap {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written.text() {
            text if text == "auto" => Ok(Self::Auto),
            text => (Written::Text(text).try_into().map(Self::One))
                .map_err(|_| "expected \"auto\", or a device such as \"cpu\" or \"cuda:0\""),
        }
    }
}

impl From<DeviceMap> for String {
    fn from(map: DeviceMap) -> Self {
        match map {
            DeviceMap::Auto => "auto".to_owned(),
            DeviceMap::One(name) => name.into(),
        }
    }
}

/// A number of bytes, or an amount such as `10GiB` or `500 MB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written")]
pub struct Bytes(pub usize);

impl TryFrom<Written> for Bytes {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let text = written.text();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = [["", "b"], ["kib", "kb"], ["mib", "mb"], ["gib", "gb"], ["tib", "tb"]];
        let power = units.iter().position(|names| names.contains(&unit));
        let base: f64 = if unit.contains('i') { 1024.0 } else { 1000.0 };
        let bytes = number
            .trim()
            .parse::<f64>()
            .ok()
            .zip(power)
            .map(|(count, power)| count * base.powi(power as i32));
        let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
        bytes.map(|bytes| Self(bytes as usize)).ok_or("expected an amount of memory such as \"10GiB\"")
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&indicatif::HumanBytes(self.0 as u64).to_string())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn amounts_are_read_as_accelerate_reads_them() {
        for (written, bytes) in
            [(json!("10GiB"), 10 << 30), (json!("1.5 gb"), 1_500_000_000), (json!(4096), 4096)]
        {
            assert_eq!(from_value::<Bytes>(written).unwrap(), Bytes(bytes));
        }
        for wrong in ["", "GiB", "-1GiB", "0", "10 gigs", "1e3GB", "nan"] {
            assert!(from_value::<Bytes>(json!(wrong)).is_err(), "{wrong}");
        }
    }

    #[test]
    fn devices_have_several_spellings() {
        let read = |written| from_value::<DeviceName>(written).ok().map(String::from);
        let names =
            [json!(1), json!("2"), json!("CUDA"), json!("cpu"), json!("cpu:3")].map(|one| read(one).unwrap());
        assert_eq!(names, ["cuda:1", "cuda:2", "cuda:0", "cpu:0", "cpu:3"]);
        assert_eq!(
            ["mps", "cuda:", "cuda:-1", "disk"].map(|wrong| read(json!(wrong))),
            [None, None, None, None]
        );
    }
}
