//! Numbers as a person reads them.

use indicatif::HumanCount;
use serde_json::Value;

pub const NOT_FINITE: &str = "not finite";

/// Four significant digits, or all that stand before the point.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => NOT_FINITE.to_owned(),
        0.0 => "0".to_owned(),
        size if !(1e-3..1e9).contains(&size) => format!("{value:.2e}"),
        size @ 1e3.. => format!("{}{}", if value < 0.0 { "-" } else { "" }, grouped(size.round() as u64)),
        size => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
    }
}

/// A metric, which JSON holds as null if it is not finite.
pub fn metric(value: &Value) -> String {
    rounded(value.as_f64().unwrap_or(f64::NAN))
}

pub fn grouped(count: u64) -> String {
    HumanCount(count).to_string()
}

/// As short as can be, for a round number.
pub fn tick(value: f64) -> String {
    let tidy = |value: f64| format!("{value:.6e}").parse::<f64>().unwrap_or(value);
    match tidy(value).abs() {
        0.0 => "0".to_owned(),
        1e9..1e12 => format!("{}B", tidy(value / 1e9)),
        1e6..1e9 => format!("{}M", tidy(value / 1e6)),
        1e4..1e6 => format!("{}k", tidy(value / 1e3)),
        1e-2..1e4 => tidy(value).to_string(),
        _ => format!("{:e}", tidy(value)),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        0..10 => format!("{seconds:.1} s"),
        whole @ 10..120 => format!("{whole} s"),
        whole @ 120..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
    }
}

/// A recipe's value, as one would give it to `--set`.
pub fn setting(value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::String(text), _) => text.clone(),
        (Value::Array(list), _) if !list.is_empty() => {
            list.iter().map(setting).collect::<Vec<_>>().join(", ")
        }
        (_, Some(number)) if value.is_f64() && number != 0.0 && !(1e-2..1e6).contains(&number.abs()) => {
            format!("{number:e}")
        }
        (_, Some(number)) if value.is_f64() => number.to_string(),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_true() {
        assert_eq!(
            [0.012345678, -2.5, 123.456, -12345.6, 3e-5, 1e300, f64::NAN].map(rounded),
            ["0.01235", "-2.500", "123.5", "-12,346", "3.00e-5", "1.00e300", NOT_FINITE]
        );
        assert_eq!(
            [0.1 + 0.2, -0.0, 2e-4, 1500.0, 25e3, 1.5e6].map(tick),
            ["0.3", "0", "2e-4", "1500", "25k", "1.5M"]
        );
        assert_eq!([2e-4, 0.0, 32.0, 1e30].map(|value| setting(&value.into())), ["2e-4", "0", "32", "1e30"]);
        assert_eq!([0.26, 59.6, 125.0, 7380.0].map(duration), ["0.3 s", "60 s", "2 min 5 s", "2 h 3 min"]);
    }
}
