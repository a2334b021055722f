use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;
use crate::settings::{Algorithm, Choice, FlowMode, Settings, Shape};

fn load(content: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Environment {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.conf");
    fs::write(&path, content).unwrap();
    let config = [(CONFIG, path.to_str().unwrap())];
    let mut found = Environment::from_variables(variables.iter().copied().chain(config));
    found.settings.config = None;
    found
}

#[test]
fn a_file_is_read_as_people_save_and_type_it() {
    let clean = "format = 1\nSIDESTEP_FLOW = off\nSIDESTEP_BY_SIZE = any: 8 get, 9 put\nSIDESTEP_NODE = é#1\n";
    let rules = "8 get, 9 put".parse().unwrap();
    let expected = Settings::builder().flow(FlowMode::Off).by_size(rules).node(Some("é#1".into()));
    let expected = expected.build().unwrap();
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(unit).collect::<Vec<_>>()
    };
    let texts = [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\r"),
        clean.replace(" = ", ":\t"),
        "#!/bin/sh\nexport SIDESTEP_FLOW='OFF' # why\n\n by-size=8 get\nBy Size: 9 put\nnode=é#1"
            .into(),
        "; old\n\"flow\" = “off”\nflow = 0\nby_size = \"8 get, 9 put\"#\nnode = é#1 # a\ntrace ="
            .into(),
    ];
    let others = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [b"# \xe9\n", clean.as_bytes()].concat(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(others) {
        let found = load(&bytes, &[]);
        assert_eq!((found.errors, found.unknown), (vec![], vec![]));
        assert_eq!(found.settings, expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn the_environment_wins_over_the_file() {
    let variables =
        [("SIDESTEP_FLOW", "tokens"), ("SIDESTEP_BY_SIZE", "none"), ("SIDESTEP_MAX_SKIPS", "")];
    let found = load("flow = off\nby_size = 8 get\nmax_skips = 9", &variables);
    let expected = Settings::builder().flow(FlowMode::Tokens).max_skips(9).build().unwrap();
    assert_eq!(found.settings, expected);
    assert_eq!(found.origin("SIDESTEP_FLOW"), Some(Origin::Variable));
    assert_eq!(found.origin("SIDESTEP_MAX_SKIPS"), Some(Origin::Line(3)));
}

#[test]
fn a_fault_is_named_with_its_file_and_line() {
    for (content, message) in [
        (&b"\r\nflow = fast"[..], ", line 2: SIDESTEP_FLOW=\"fast\" is not valid: expected rtt,"),
        (b"flow off", ", line 1: expected `NAME = value`"),
        (b"{\"flow\": \"off\"}", ", line 1: expected `NAME = value`"),
        (b"node = \"a", ", line 1: a quote is not closed"),
        (b"node = \"a\" b", ", line 1: there is text after the closing quote"),
        (b"report = caf\xe9", ", line 1: the value is not in UTF-8"),
        (b"flow = off\nflow = rtt", ", line 2: SIDESTEP_FLOW has another value on line 1"),
        (
            b"by_size = 1-9 get\nby_size = 9 put",
            ", line 2: SIDESTEP_BY_SIZE=\"9 put\" is not valid: `1-9 get` and",
        ),
        (b"config = other", ", line 1: a settings file cannot name another"),
        (b"[new]\nformat = 2", ", line 2: format 2 is from a newer Sidestep"),
        (b"format = one", ", line 1: \"one\" is not a format"),
        (b"\x7fELF\0", ": it is not text"),
        (&vec![b'\n'; (1 << 20) + 1], ": it is longer than the limit of 1 MiB"),
    ] {
        let errors = load(content, &[]).errors;
        assert!(
            errors.len() == 1 && errors[0].to_string().contains(&format!("s.conf\"{message}")),
            "{errors:?}"
        );
    }
    for (path, cause) in [("/no/such.conf", "No such file"), ("/", "it is not a regular file")] {
        let error = Environment::from_variables([(CONFIG, path)]).errors[0].to_string();
        assert!(error.starts_with(&format!("settings file {path:?}: cannot read it: {cause}")));
    }
}

#[test]
fn an_unknown_name_only_warns() {
    let found = load("folw = off\ndisable = on", &[]);
    let warning = ", line 1: folw is not a setting and is ignored; the nearest is SIDESTEP_FLOW";
    assert!(found.unknown[0].to_string().ends_with(warning));
    assert!(found.errors.is_empty() && found.settings.disable());
}

#[test]
fn rewriting_changes_only_the_lines_concerned() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["s.conf", "link"].map(|name| folder.path().join(name));
    let before =
        "# mine\nby_size = 2 ranks on 1 node: 8 get; any: 9 put # both\ncma: on\nfuture = 1\n";
    fs::write(&path, before).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&path, &link).unwrap();
    let (pair, four) =
        (Shape::Exactly { ranks: 2, nodes: 1 }, Shape::Exactly { ranks: 4, nodes: 1 });

    let mut file = SettingsFile::open_or_new(&link).unwrap();
    file.set_rules(four, &[], "first").unwrap();
    file.set_rules(pair, &[(1024..=usize::MAX, Choice::Host)], "two\nlines").unwrap();
    file.set_rules(four, &[(1..=8, Choice::Run(Algorithm::Bruck))], "").unwrap();
    file.set("SIDESTEP_CMA", "off", "slow").unwrap();
    file.set("SIDESTEP_CMA", "maybe", "").unwrap_err();
    file.save().unwrap();

    let after = "# mine\nby_size = any: 9 put  # both\nSIDESTEP_CMA = off  # slow\nfuture = 1\n\
                 SIDESTEP_BY_SIZE = 4 ranks on 1 node: 1-8 bruck\n\
                 SIDESTEP_BY_SIZE = 2 ranks on 1 node: 1K- host  # two lines\n";
    assert_eq!(fs::read_to_string(&path).unwrap(), after);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(link.is_symlink() && fs::read_dir(folder.path()).unwrap().count() == 2);
}
