//! Reads values as UCX and NCCL do.

use sidestep_transport::verbs::{PortList, Wish};

pub(super) enum Value {
    /// The library is left to choose.
    Unset,
    /// As our own variable would have it.
    Number(i64),
    Wish(Wish),
}

/// The value, or what was expected.
type Reading = Result<Value, &'static str>;
pub(super) type Reader = fn(&str) -> Reading;

/// The number at the start of `text`. Neither library minds what follows it.
fn leading(text: &str, radix: u32) -> Result<i64, &'static str> {
    let end = text.find(|c: char| !c.is_digit(radix) && !"+-".contains(c)).unwrap_or(text.len());
    i64::from_str_radix(&text[..end], radix).map_err(|_| "a number")
}

fn index<T: TryFrom<i64>>(reading: Reading, wish: fn(T) -> Wish) -> Reading {
    let Value::Number(number) = reading? else { return Ok(Value::Unset) };
    T::try_from(number).map(wish).map(Value::Wish).map_err(|_| "an entry of the port's table")
}

/// A queue pair takes no more than 7, but larger values are common.
fn retries(reading: Reading) -> Reading {
    reading.map(|value| if let Value::Number(8..) = value { Value::Number(7) } else { value })
}

fn ports(list: PortList) -> Reading {
    Ok(if list.entries.is_empty() { Value::Unset } else { Value::Wish(Wish::Ports(list)) })
}

/// Whether `text` starts with `mark`, which is then dropped.
fn take(text: &mut &str, mark: char) -> bool {
    text.strip_prefix(mark).map(|rest| *text = rest).is_some()
}

pub(super) mod ucx {
    use std::time::Duration;

    use sidestep_util::syntax::Syntax;

    use super::super::super::syntax::Time;
    use super::{PortList, Reading, Value, Wish, index, leading, ports, take};

    /// UCX takes no more names than this.
    const MOST_DEVICES: usize = 64;

    pub(in super::super) fn number(text: &str) -> Reading {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Value::Unset),
            "inf" => Ok(Value::Number(i64::MAX)),
            _ => leading(text, 10).map(Value::Number),
        }
    }

    pub(in super::super) fn gid(text: &str) -> Reading {
        index(number(text), Wish::GidIndex)
    }

    pub(in super::super) fn retries(text: &str) -> Reading {
        super::retries(number(text))
    }

    /// The key itself.
    pub(in super::super) fn pkey(text: &str) -> Reading {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Value::Unset),
            key if key.starts_with("0x") => {
                index(leading(&key[2..], 16).map(Value::Number), Wish::Partition)
            }
            _ => Err("auto, or a key such as 0x7fff"),
        }
    }

    /// A time, which is rounded to the nearest exponent.
    pub(in super::super) fn timeout(text: &str) -> Reading {
        let time = Time(Duration::ZERO..=Duration::MAX).read(text.as_ref());
        let seconds = time.ok_or("a finite time, such as 1.5s")?.as_secs_f64();
        Ok(Value::Number((seconds / 4.096e-6).log2().round().max(1.0) as i64))
    }

    /// `all`, or whole names such as `mlx5_0:1,mlx5_[2-3],eth0`, perhaps after a `^`.
    pub(in super::super) fn devices(mut text: &str) -> Reading {
        let excludes = take(&mut text, '^');
        let words = text.split(',').map(str::trim).filter(|word| !["", "all"].contains(word));
        let entry = |word: String| match word.split_once(':') {
            Some((name, port)) => port.parse().map(|port| (name.to_owned(), Some(port))).ok(),
            None => Some((word, None)),
        };
        let words = words.flat_map(|word| expanded(word).unwrap_or_else(|| vec![word.to_owned()]));
        let entries: Vec<_> = words.filter_map(entry).collect();
        let may_be_interfaces = entries.iter().all(|(_, port)| port.is_none());
        ports(PortList { entries, excludes, are_prefixes: false, may_be_interfaces })
    }

    fn expanded(word: &str) -> Option<Vec<String>> {
        let (start, rest) = word.split_once('[')?;
        let (range, end) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let numbers = first.parse::<u32>().ok()?..=last.parse().ok()?;
        Some(numbers.take(MOST_DEVICES).map(|number| format!("{start}{number}{end}")).collect())
    }
}

pub(super) mod nccl {
    use super::{PortList, Reading, Value, Wish, index, leading, ports, take};

    /// As in C, so it may be hexadecimal or octal.
    pub(in super::super) fn number(text: &str) -> Reading {
        let number = match text.as_bytes() {
            [b'0', b'x' | b'X', ..] => leading(&text[2..], 16),
            [b'0', ..] => leading(text, 8),
            _ => leading(text, 10),
        };
        number.map(|it| if it == -1 { Value::Unset } else { Value::Number(it) })
    }

    pub(in super::super) fn gid(text: &str) -> Reading {
        index(number(text), Wish::GidIndex)
    }

    pub(in super::super) fn retries(text: &str) -> Reading {
        super::retries(number(text))
    }

    /// The key's place in the port's table.
    pub(in super::super) fn pkey(text: &str) -> Reading {
        index(number(text), Wish::PartitionIndex)
    }

    /// Entries of the form `name:port:rail:plane`. A name is a prefix, unless the list starts with
    /// `=` or `^=`.
    pub(in super::super) fn devices(mut text: &str) -> Reading {
        let (excludes, are_prefixes) = (take(&mut text, '^'), !take(&mut text, '='));
        let entry = |word: &str| {
            let mut fields = word.split(':').map(str::trim);
            let name = fields.next().filter(|name| !name.is_empty())?;
            let port = fields.next().filter(|port| !["", "-1"].contains(port));
            // No port has the number 0.
            Some((name.to_owned(), port.map(|port| port.parse().unwrap_or(0))))
        };
        let entries = text.split(',').filter_map(entry).collect();
        ports(PortList { entries, excludes, are_prefixes, may_be_interfaces: false })
    }
}
