use super::*;

fn hello_with(fields: &str) -> String {
    format!(r#"{{"type":"hello","v":1,"run":"r",{fields}}}"#)
}

fn hello(fields: &str) -> Hello {
    match parse(hello_with(fields).as_bytes()).unwrap() {
        Message::Hello(hello) => *hello,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_bad_line_is_refused_by_the_name_of_its_field() {
    let step = |fields: &str| format!(r#"{{"type":"step",{fields}}}"#);
    let long = "x".repeat(257);
    let cases = [
        ("nonsense".into(), Fault::Malformed, "not valid JSON"),
        (r#"{"type":"bye"} {}"#.into(), Fault::Malformed, "trailing"),
        ("[1]".into(), Fault::Malformed, "object"),
        ("{}".into(), Fault::Malformed, "`type`"),
        (r#"{"type":"hello","run":"r"}"#.into(), Fault::Malformed, "`v`"),
        (r#"{"type":"hello","v":2,"run":7}"#.into(), Fault::Version, "`v`"),
        (r#"{"type":"hello","v":1}"#.into(), Fault::Malformed, "`run`"),
        (r#"{"type":"hello","v":1,"run":""}"#.into(), Fault::OutOfRange, "`run`"),
        (hello_with(r#""rank":-1"#), Fault::Malformed, "`rank`"),
        (hello_with(r#""rank":1"#), Fault::OutOfRange, "`rank`"),
        (hello_with(r#""world_size":0"#), Fault::OutOfRange, "`world_size`"),
        (hello_with(r#""log_every":0"#), Fault::OutOfRange, "`log_every`"),
        (hello_with(r#""seq_len":NaN"#), Fault::Malformed, "`seq_len`"),
        (hello_with(r#""mode":"fast""#), Fault::Malformed, "`mode`"),
        (hello_with(r#""model":7"#), Fault::Malformed, "`model`"),
        (hello_with(r#""parallel":{"tp":0}"#), Fault::OutOfRange, "`parallel.tp`"),
        (hello_with(r#""parallel":{"pp":2,"stage":2}"#), Fault::OutOfRange, "`parallel.stage`"),
        (hello_with(r#""device":{"peak_tflops":0}"#), Fault::OutOfRange, "`device.peak_tflops`"),
        (hello_with(&format!(r#""device":{{"name":"{long}"}}"#)), Fault::Limit, "`device.name`"),
        (hello_with(r#""parts":{"ref":{"seq_len":0}}"#), Fault::OutOfRange, "`parts.ref.seq_len`"),
        (hello_with(&format!(r#""x":{}{}"#, "[".repeat(64), "]".repeat(64))), Fault::Limit, "64 levels"),
        (step(r#""t":1"#), Fault::Malformed, "`step`"),
        (step(r#""step":1.5,"t":1"#), Fault::Malformed, "`step`"),
        (step(r#""step":1,"t":Infinity"#), Fault::Malformed, "`t`"),
        (step(r#""step":1,"t":1e999"#), Fault::Malformed, "`t`"),
        (step(r#""step":1,"t":1,"tokens":NaN"#), Fault::Malformed, "`tokens`"),
        (step(r#""step":1,"t":1,"tokens":-1"#), Fault::OutOfRange, "`tokens`"),
        (step(r#""step":1,"t":1,"forward":"1""#), Fault::Malformed, "`forward`"),
        (step(r#""step":1,"t":1,"data_wait":-1"#), Fault::OutOfRange, "`data_wait`"),
        (step(r#""step":1,"t":1,"flops":1e300"#), Fault::OutOfRange, "`flops`"),
        (step(r#""step":1,"t":1,"paused":{"train":1}"#), Fault::OutOfRange, "`paused`"),
        (step(r#""step":1,"t":1,"pause":"restart""#), Fault::OutOfRange, "`pause`"),
    ];
    for (line, fault, named) in cases {
        let rejection = parse(line.as_bytes()).unwrap_err();
        assert!(rejection.reason == fault && rejection.message.contains(named), "{line}: {rejection:?}");
    }
}

#[test]
fn invalid_utf8_is_refused_even_in_an_unknown_field() {
    assert_eq!(parse(b"{\"type\":\"step\",\"step\":1,\"t\":1,\"x\":\"\xff\"}").unwrap_err().reason, Fault::Malformed);
}

#[test]
fn field_order_nulls_and_unknown_fields_do_not_matter() {
    let expected = Message::Step(Report { step: 3, t: 1.5, tokens: Some(7.0), ..Report::default() });
    for line in [
        r#"{"type":"step","step":3,"t":1.5,"tokens":7}"#,
        r#"{"t":1.5,"tokens":7.0,"step":3,"type":"step"}"#,
        r#"{"type": "step", "step": 3, "t": 1.5, "tokens": 7, "paused": null, "slots": null, "loss": NaN}"#,
    ] {
        assert_eq!(parse(line.as_bytes()).unwrap(), expected);
    }
    assert_eq!(
        hello(r#""rank":null,"device":{"count":null},"new":[1]"#),
        Hello { precision_assumed: true, ..Hello::new("r") }
    );
}

#[test]
fn a_config_keeps_its_nulls_and_may_hold_infinity() {
    let model = hello(r#""model":{"sliding_window":null,"limit":[0.0,Infinity]}"#).model.unwrap();
    assert_eq!(model.as_str(), r#"{"limit":[0.0,"Infinity"],"sliding_window":null}"#);
}

#[test]
fn of_two_fields_with_one_name_the_later_counts() {
    assert_eq!(hello(r#""rank":"x","world_size":4,"r\u0061nk":3"#).rank, 3);
}

#[test]
fn sixty_four_levels_are_allowed() {
    assert_eq!(hello(&format!(r#""x":{}{},"y":[[]]"#, "[".repeat(63), "]".repeat(63))).run, "r");
}

#[test]
fn a_reply_does_not_repeat_a_huge_value() {
    let rejection = parse(hello_with(&format!(r#""mode":"{}""#, "x".repeat(100_000))).as_bytes()).unwrap_err();
    assert!(rejection.message.len() <= 512);
}
