//! `train.report_to`

use std::fmt;

use serde::{Deserialize, Serialize};

const EXPECTED: &str = r#"expected "none", "all", or any of "tensorboard", "mlflow" and "wandb""#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tracker {
    Tensorboard,
    Mlflow,
    Wandb,
}

impl Tracker {
    pub const ALL: [Self; 3] = [Self::Tensorboard, Self::Mlflow, Self::Wandb];
}

impl fmt::Display for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tensorboard => "tensorboard",
            Self::Mlflow => "mlflow",
            Self::Wandb => "wandb",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Names", into = "Names")]
pub enum ReportTo {
    /// Those that are set up on this machine, as in transformers.
    All,
    Only(Vec<Tracker>),
}

impl ReportTo {
    pub fn trackers(&self) -> &[Tracker] {
        match self {
            Self::All => &Tracker::ALL,
            Self::Only(trackers) => trackers,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a tracker's name, or a list of names")]
enum Names {
    One(String),
    More(Vec<String>),
}

impl TryFrom<Names> for ReportTo {
    type Error = &'static str;

    fn try_from(given: Names) -> Result<Self, Self::Error> {
        let text = match given {
            Names::One(text) => text.to_lowercase(),
            Names::More(names) => names.join(",").to_lowercase(),
        };
        // A shell leaves `[wandb,mlflow]` of a list, and Python prints `['wandb', 'mlflow']`.
        let is_gap = |c: char| c.is_whitespace() || ",[]'\"".contains(c);
        let names: Vec<_> = text.split(is_gap).filter(|name| !name.is_empty()).collect();
        let is_known = |name: &&str| Tracker::ALL.iter().any(|tracker| tracker.to_string() == *name);
        let is_named = |tracker: &Tracker| names.contains(&&*tracker.to_string());
        match names[..] {
            ["all"] => Ok(Self::All),
            ["none"] => Ok(Self::Only(Vec::new())),
            _ if names.iter().all(is_known) => {
                Ok(Self::Only(Tracker::ALL.into_iter().filter(is_named).collect()))
            }
            _ => Err(EXPECTED),
        }
    }
}

impl From<ReportTo> for Names {
    fn from(report_to: ReportTo) -> Self {
        match report_to {
            ReportTo::All => Self::One("all".to_owned()),
            ReportTo::Only(trackers) => Self::More(trackers.iter().map(Tracker::to_string).collect()),
        }
    }
}
