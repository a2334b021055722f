//! Follows what a site has set for UCX or NCCL, where it has set nothing for Sidestep.

mod spelling;
#[cfg(test)]
mod tests;
mod variables;

use sidestep_transport::verbs::Preference;
use spelling::{Reader, Value};
pub(super) use variables::Variables;

use super::environment::Environment;
use super::table::Setting;

/// One library's names for a setting, of which the first that is set counts, and how it reads them.
type Names = (&'static [&'static str], Reader);

/// UCX lets a transport's prefix override that of its family.
macro_rules! on_rc {
    ($name:literal $(, $general:literal)?) => {
        &[
            concat!("UCX_RC_MLX5_", $name),
            concat!("UCX_RC_VERBS_", $name),
            concat!("UCX_RC_", $name),
            $($general)?
        ]
    };
}

/// Each setting, with UCX's names and then NCCL's.
const INHERITED: [(&str, [Names; 2]); 7] = {
    use spelling::{nccl, ucx};
    [
        (
            "SIDESTEP_DEVICE",
            [(&["UCX_NET_DEVICES"], ucx::devices), (&["NCCL_IB_HCA"], nccl::devices)],
        ),
        (
            "SIDESTEP_GID_INDEX",
            [(&["UCX_IB_GID_INDEX"], ucx::gid), (&["NCCL_IB_GID_INDEX"], nccl::gid)],
        ),
        (
            "SIDESTEP_PKEY",
            [(on_rc!("PKEY", "UCX_IB_PKEY"), ucx::pkey), (&["NCCL_IB_PKEY"], nccl::pkey)],
        ),
        (
            "SIDESTEP_SERVICE_LEVEL",
            [(on_rc!("SL", "UCX_IB_SL"), ucx::number), (&["NCCL_IB_SL"], nccl::number)],
        ),
        (
            "SIDESTEP_TRAFFIC_CLASS",
            [
                (on_rc!("TRAFFIC_CLASS", "UCX_IB_TRAFFIC_CLASS"), ucx::number),
                (&["NCCL_IB_TC"], nccl::number),
            ],
        ),
        (
            "SIDESTEP_ACK_TIMEOUT",
            [(on_rc!("TIMEOUT"), ucx::timeout), (&["NCCL_IB_TIMEOUT"], nccl::number)],
        ),
        (
            "SIDESTEP_RETRY_COUNT",
            [(on_rc!("RETRY_COUNT"), ucx::retries), (&["NCCL_IB_RETRY_CNT"], nccl::retries)],
        ),
    ]
};

impl Environment {
    /// A value that cannot be used is never an error, as it was not meant for Sidestep.
    pub(super) fn inherit(&mut self, variables: &Variables) {
        for (ours, libraries) in INHERITED {
            if self.is_set(ours) {
                continue;
            }
            let setting = Setting::named(ours).expect("the table has it");
            for (names, read) in libraries {
                let Some((source, text)) = names.iter().find_map(|name| variables.get(name)) else {
                    continue;
                };
                let settings = &mut self.settings;
                let why = match read(text) {
                    Ok(Value::Unset) => continue,
                    // Only the ports can say whether it will do, so the next is kept too.
                    Ok(Value::Wish(wish)) => {
                        self.inherited.push((ours, source.clone()));
                        settings.site.preferences.push(Preference { source, wish });
                        continue;
                    }
                    Ok(Value::Number(number)) => {
                        if setting.assign(settings, number.to_string().as_ref()).is_ok() {
                            self.inherited.push((ours, source));
                            break;
                        }
                        format!("it amounts to {number}, and must be {}", setting.accepts())
                    }
                    Err(expected) => format!("expected {expected}"),
                };
                settings.site.ignored.push(format!("{ours} does not follow {source}: {why}"));
            }
        }
    }
}
