use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const SAMPLE: &str = "# greenctx_trace v2\n# time_unit=ms\n# clock_mode=wall\n\
                      timestamp,num_sms,tag\n5,16,début\n2000,40\n";

fn steps(trace: &Trace) -> Vec<(i64, u32, &str)> {
    let rows = trace.rows().iter();
    rows.map(|row| (row.timestamp, row.sm_count, row.tag.as_deref().unwrap_or(""))).collect()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn the_way_a_file_was_typed_or_saved_changes_nothing() {
    let marked = format!("\u{feff}{SAMPLE}");
    let texts = [
        SAMPLE.to_owned(),
        marked.clone(),
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        SAMPLE.replace('\n', "\n\n,,\n \t\n\"\",\"\"\n"),
        SAMPLE.trim_end().to_owned(),
        SAMPLE.replace(',', ";"),
        format!("sep=;\n{}", SAMPLE.replace(',', ";")),
        SAMPLE.replace(',', "\t"),
        SAMPLE.replace(',', "\t, "),
        SAMPLE.replace(',', "\u{a0}, ").replace('=', " = "),
        SAMPLE.to_uppercase().replace("DÉBUT", "début"),
        SAMPLE.replace("# time_unit=ms", "time_unit=ms"),
        SAMPLE.replace("time_unit=ms", "Time Unit: Milliseconds"),
        SAMPLE.replace("time_unit=ms", "time_unit,ms"),
        SAMPLE.replace("ms\n# clock", "ms, clock"),
        SAMPLE.replace("timestamp,num_sms,tag\n", ""),
        SAMPLE.replace("timestamp,num_sms", "Time (ms),SM count"),
        SAMPLE.replace("timestamp,num_sms", "Zeit,Anzahl"),
        SAMPLE.replace("2000,40", "2.00E+03,4e1"),
        format!("####,,\n#\n#1,8\n#TODO!\n{SAMPLE}"),
        "#,timestamp,num_sms,tag\n1,5,16,début\n2,2000,40\n# time_unit=ms".to_owned(),
        SAMPLE.replace("2000,40", "2000.00,+40.0"),
        SAMPLE.replace("2000", "\"2,000.0\""),
        SAMPLE.replace("2000", "2\u{202f}000"),
        each_line(SAMPLE, |line| format!("{line},,,")),
        each_line(SAMPLE, |line| format!(",{line}")),
        each_line(SAMPLE, |line| format!("\"{}\"", line.replace(',', "\", \""))),
        format!("My trace,,\n{SAMPLE}"),
        "tag,num_sms,timestamp,owner\ndébut,16,5,me\n,40,2000\n# time_unit=ms".to_owned(),
        "5,16,début\n2000,40\ntimestamp,num_sms,tag\n# time_unit=ms".to_owned(),
    ];
    let encoded = [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(SAMPLE, u16::to_le_bytes),
        utf16(SAMPLE, u16::to_be_bytes),
        SAMPLE.chars().map(|c| c as u8).collect(),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let shown = String::from_utf8_lossy(&file);
        let trace = Trace::parse(&file).unwrap_or_else(|error| panic!("{shown:?}: {error}"));
        assert_eq!(steps(&trace), [(5, 16, "début"), (2000, 40, "")], "{shown:?}");
        let kind = (trace.version(), trace.clock(), trace.time_unit());
        assert_eq!(kind, (2, Clock::Wall, TimeUnit::Milliseconds), "{shown:?}");
    }
}

#[test]
fn version_1_is_three_numbers_in_microseconds() {
    for file in ["# a=b\n-5 8 1\n\n  70\t16   9\n", "-5\t8\t1\r\n70\t16\t9\t\r\n"] {
        let trace = Trace::parse(file).unwrap();
        assert_eq!((trace.version(), steps(&trace)), (1, vec![(-5, 8, ""), (70, 16, "")]));
        assert_eq!(trace.at_time(Duration::from_nanos(69_999)), Some(8));
        assert_eq!(trace.at_time(Duration::from_micros(70)), Some(16));
    }
}

#[test]
fn tags_are_free_text() {
    let trace = Trace::parse("0,8,a;b=c\n1,8,\"x, \"\"y\"\"\"\n2,8,5\" disk #2\n").unwrap();
    assert_eq!(steps(&trace), [(0, 8, "a;b=c"), (1, 8, "x, \"y\""), (2, 8, "5\" disk #2")]);
}

#[test]
fn steps_are_never_scaled_and_a_step_column_names_the_clock() {
    let trace = Trace::parse("# time_unit=s\nStep,num_sms\n3,8\n").unwrap();
    assert_eq!((trace.clock(), trace.at_step(2), trace.at_step(3)), (Clock::Step, None, Some(8)));
    assert_eq!(Trace::parse("# clock_mode=wall\nstep,sms\n3,8").unwrap().clock(), Clock::Wall);
}

#[test]
fn the_largest_times_do_not_overflow() {
    let trace = Trace::parse(format!("# time_unit=s\n0,8\n{},16", i64::MAX)).unwrap();
    assert_eq!(trace.at_time(Duration::from_secs(1 << 62)), Some(8));
    assert_eq!((trace.at_time(Duration::MAX), trace.at_step(u64::MAX)), (Some(16), Some(16)));
}

#[test]
fn what_has_no_effect_gets_a_warning() {
    let file = "# time_unit=s\n# v2 clock_mode=step\nIn ms\ntime,sms\n1,8\n# time_unit=ms\n";
    let trace = Trace::parse(file).unwrap();
    assert_eq!(trace.time_unit(), TimeUnit::Milliseconds);
    let expected = [
        "line 2: \"v2 clock_mode=step\" is read as a comment",
        "line 6: time_unit=ms replaces the earlier time_unit, for all rows",
        "line 3: \"In ms\" is skipped as a title",
    ];
    assert_eq!(trace.warnings(), expected);
    assert!(Trace::parse(SAMPLE).unwrap().warnings().is_empty());
}

#[test]
fn a_bad_line_is_an_error_with_its_number_and_cause() {
    for (file, line, cause) in [
        ("0,8\r\n\r\n# c\r\n1O,16\r\n", 4, "timestamp \"1O\" is not a whole number"),
        ("O,16\n5,8", 1, "timestamp \"O\""),
        ("l0,l6\n50,8", 1, "timestamp \"l0\""),
        ("0,8\nten,many", 2, "timestamp \"ten\""),
        ("0,8\n5,", 2, "SM count is missing"),
        ("0\t8\n\t16\t32", 2, "timestamp is missing"),
        ("0,8\n5;16", 2, "is not a row"),
        ("0,8 # slow", 1, "SM count \"8 # slow\""),
        ("0,8,a,b", 1, "4 cells"),
        ("t,sms\n0,8\n1,500,16", 3, "3 cells"),
        ("0,8,\"a\nb\"", 1, "quote is not closed"),
        ("0,0", 1, "at least 1"),
        ("0,-8", 1, "at least 1"),
        ("0,8.5", 1, "not a whole number"),
        ("0,4294967296", 1, "out of range"),
        ("9223372036854775808,8", 1, "out of range"),
        ("0;8\n1,5;8", 2, "has a fraction"),
        ("0;8\n1.000;8", 2, "ambiguous"),
        ("\"1,000\",8", 1, "ambiguous"),
        ("1.23457E+11,8", 1, "may have been rounded"),
        ("15e-1,8", 1, "not a whole number"),
        ("0,8\n#N/A,16", 2, "timestamp \"#N/A\""),
        ("0;8\n\"#DIV/0!\";16", 2, "timestamp \"#DIV/0!\""),
        ("0\t8\n####\t16", 2, "timestamp \"####\""),
        ("9,8\n\n8,8", 3, "less than line 1's, 9"),
        ("time,sms\n0,8\ntime,sms\n", 3, "first is on line 1"),
        ("step,time,sms\n0,0,8", 1, "cannot tell which columns"),
        ("sms,when\n8,16", 1, "cannot tell which columns"),
        ("time_ms,sms\n0,8", 1, "not in the trace's time_unit, us"),
        ("0,8\n# time_unit=ns", 2, "must be us, ms or s"),
        ("# time_unit=\n0,8", 1, "must be us, ms or s"),
        ("# clock_mode=cpu\n0,8", 1, "must be wall or step"),
        ("# time_units=ms\n0,8", 1, "did you mean time_unit?"),
        ("0 8 1\n# time_unit=ms", 2, "version 1 has no directives"),
        ("0 8 1\n5 8", 2, "is not a row"),
        ("time sms duration\n0 8 1", 1, "is not a row"),
        ("0 8 x", 1, "duration \"x\""),
    ] {
        let error = Trace::parse(file).expect_err(file);
        assert_eq!(error.line(), Some(line), "{file:?}: {error}");
        assert!(error.to_string().contains(cause), "{file:?}: {error}");
    }
}

#[test]
fn a_file_that_is_no_trace_says_what_it_is() {
    let problem = |file: &[u8]| Trace::parse(file).unwrap_err();
    for empty in ["", "\u{feff}", "# time_unit=ms\n,,\n", "timestamp,num_sms\n"] {
        assert!(matches!(problem(empty.as_bytes()).problem(), TraceProblem::NoRows), "{empty:?}");
    }
    assert!(matches!(problem(b"PK\x03\x04..").problem(), TraceProblem::Workbook));
    assert!(matches!(problem(b"\x7fELF\x02\0\0").problem(), TraceProblem::NotText));
    assert!(matches!(problem(&vec![b'\n'; MAX_BYTES + 1]).problem(), TraceProblem::TooLarge));
    assert!(matches!(Trace::load("/dev/zero").unwrap_err().problem(), TraceProblem::TooLarge));
}

fn rows() -> impl Strategy<Value = Vec<(i64, u32, String)>> {
    let tag = prop::string::string_regex("([a-z0-9][a-z0-9 ,;\t\"#=é]{0,6}[a-z\"])?").unwrap();
    let row = (-5..60i64, 1..200u32, tag);
    prop::collection::vec(row, 1..12).prop_map(|mut rows| {
        rows.sort_by_key(|row| row.0);
        rows
    })
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(5),
        cases: 128,
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn written_rows_are_read_back_and_looked_up(
        rows in rows(),
        separator in "[,;\t]",
        ending in "\n|\r\n|\r|\n\n",
        header: bool,
        query in 0..70_000u64,
    ) {
        let mut file = format!("# time_unit=ms{separator}{ending}");
        if header {
            file += &format!("Timestamp{separator}NUM_SMS{separator}tag{ending}");
        }
        for (timestamp, sm_count, tag) in &rows {
            let tag = tag.replace('"', "\"\"");
            file += &format!("{timestamp}{separator}{sm_count}{separator}\"{tag}\"{ending}");
        }
        let trace = Trace::parse(&file).unwrap();
        let written: Vec<_> = rows.iter().map(|row| (row.0, row.1, row.2.as_str())).collect();
        prop_assert_eq!(steps(&trace), written);
        let expected = rows.iter().rev().find(|row| row.0 * 1000 <= query as i64);
        prop_assert_eq!(trace.at_time(Duration::from_micros(query)), expected.map(|row| row.1));
    }

    #[test]
    fn a_mistyped_number_is_never_skipped(
        rows in rows(),
        pick: prop::sample::Index,
        typo in "[a-zO]",
        in_count: bool,
    ) {
        let bad = pick.index(rows.len());
        let line = |(index, row): (usize, &(i64, u32, String))| match (index == bad, in_count) {
            (false, _) => format!("{},{}\n", row.0, row.1),
            (true, false) => format!("{typo}{},{}\n", row.0, row.1),
            (true, true) => format!("{},{}{typo}\n", row.0, row.1),
        };
        let file: String = rows.iter().enumerate().map(line).collect();
        prop_assert_eq!(Trace::parse(file).unwrap_err().line(), Some(bad + 1));
    }

    #[test]
    fn any_text_gives_ordered_rows_or_an_error_inside_the_file(
        file in "([0-9]{1,3}|[,;\t\" #=.é\u{2212}\u{a0}-]|\n|time_unit|sms|step|ms){0,24}",
    ) {
        match Trace::parse(&file) {
            Ok(trace) => prop_assert!(trace.rows().is_sorted_by_key(|row| row.timestamp)),
            Err(error) => prop_assert!(error.line().unwrap_or(0) <= file.lines().count()),
        }
    }
}
