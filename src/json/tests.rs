use serde_json::{Value, json};

use super::*;

const AWKWARD: &str = r#" { "b" : [ 1 , -2.5e3,[ ], { } ,"]\\" ] , "a\"" : { "x:" : null },"\u0063":1,
    "c":"é\n,", "":true, "b\u0062":[[{"y":[false]}],0] } "#;

fn parse(text: &str) -> Json {
    Json::parse(text.into()).unwrap()
}

fn unfolded(json: &Json) -> Value {
    match (json.as_list(), json.as_object()) {
        (Some(items), _) => items.iter().map(unfolded).collect(),
        (_, Some(object)) => object.keys().map(|key| (key, unfolded(object.get(key).unwrap()))).collect(),
        _ => json.as_scalar().unwrap().clone(),
    }
}

#[test]
fn non_finite_words_become_null_outside_strings_only() {
    let text = br#"{"a":[NaN,-Infinity,Infinity],"NaN":"say \"Infinity\" \\","b":NaN}"#;
    let expected = br#"{"a":[null,null,null],"NaN":"say \"Infinity\" \\","b":null}"#;
    assert_eq!(&*without_non_finite(text), expected);
}

#[test]
fn brackets_in_strings_are_not_nesting() {
    assert!(!nests_deeper_than(br#"{"a":["[[[["],"b":[]}"#, 2));
    assert!(nests_deeper_than(br#"{"a":[[]]}"#, 2));
}

#[test]
fn tree_and_text_say_what_serde_json_says() {
    for source in [AWKWARD, " 7 ", r#""\"""#, "[]", "null"] {
        let expected: Value = serde_json::from_str(source).unwrap();
        assert_eq!(unfolded(&parse(source)), expected);
        let text: Text = parse(source).to().unwrap();
        assert!(!text.as_str().contains(' '));
        assert_eq!(serde_json::to_value(&text).unwrap(), expected);
        assert_eq!(unfolded(&Json::from(&serde_json::from_str::<Text>(source).unwrap())), expected);
    }
}

#[test]
fn any_one_byte_changed_is_judged_and_read_as_serde_json_does() {
    for (at, byte) in (0..AWKWARD.len()).flat_map(|at| b"\"\\,:[]{} \t0e9d\xff".map(|byte| (at, byte))) {
        let mut bytes = AWKWARD.as_bytes().to_vec();
        bytes[at] = byte;
        assert_eq!(Json::parse(bytes.clone()).ok().as_ref().map(unfolded), serde_json::from_slice(&bytes).ok());
    }
    assert!([r#"["\ud800"]"#, "[1e999]"].iter().all(|text| Json::parse((*text).into()).is_err()));
}

#[test]
fn a_marked_key_hides_its_own_member_and_no_other() {
    let text = Text::from(&json!({"a": "1", "m": ["2", {"m": "3", "n": "4"}, "5", 6], "n": [{"m": "7"}, "8"]}));
    let hide = |limit| text.hiding("", limit, |key| key == "m", |_, marked| marked);
    let expected = Text::from(&json!({"a": "1", "m": ["", {"m": "", "n": ""}, "", 6], "n": [{"m": ""}, "8"]}));
    assert_eq!(hide(expected.as_str().len() - 1), None);
    assert_eq!(hide(expected.as_str().len()), Some(expected));
}
