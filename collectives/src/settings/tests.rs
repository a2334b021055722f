use super::*;

#[test]
fn shared_settings_are_canonical() {
    let found = Environment::from_variables([("SIDESTEP_TRANSPORT", "UCX + shm")]);
    let expected = [
        ("SIDESTEP_TRANSPORT", "shm,ucx"),
        ("SIDESTEP_FLOW", "rtt"),
        ("SIDESTEP_ALGORITHM", "auto"),
    ];
    assert_eq!(found.settings.shared(), expected.map(|(name, value)| (name, value.to_owned())));
}
