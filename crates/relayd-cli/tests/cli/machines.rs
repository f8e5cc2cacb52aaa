use crate::rig::{Home, LOCAL, fails, field, start, succeeds};

#[test]
fn usage_comes_as_a_table_json_or_csv_and_a_name_stays_text() {
    let home = Home::new();
    let key = succeeds(&mut home.relayd("keygen a"));
    home.write("keys", format!("{} lab name==1+1\u{1b}[0m user=ann", key.trim()));
    home.write("relayd.toml", "block = ['tag:lost']\n[[limit]]\nwho = 'user:ann'\nrate = '1Gbit'");
    let (_relay, summary) =
        start(home.relayd(LOCAL).args(["--allow-keys-file", "keys", "--config", "relayd.toml"]));
    let ask = |command: &str| home.relayd(&format!("{command} --admin {}", field(&summary, "admin")));
    succeeds(&mut ask("doctor --client-key a"));

    let table = succeeds(&mut ask("usage"));
    assert!(table.contains(r"=1+1\u{1b}[0m") && table.contains("By tenant"), "{table}");
    let csv = succeeds(&mut ask("usage --format csv"));
    assert!(
        csv.contains(&format!(r",lab,'=1+1\u{{1b}}[0m,ann,,{},1437,0,0,0,0,0,1437", key.trim())),
        "{csv}"
    );
    let json: serde_json::Value = serde_json::from_str(&succeeds(&mut ask("usage --json"))).unwrap();
    assert_eq!(json["machines"][0]["bytes"]["derp"], 1437);
    fails(&mut ask("usage --month 2001-1"), 1, &["no usage is kept for \"2001-01\""]);

    assert!(succeeds(&mut ask("kick user:ann --for 1h")).contains("60 min"));
    fails(&mut ask("doctor --client-key a"), 1, &["admission"]);
    let status = succeeds(&mut ask("status"));
    assert!(["Kept out", "tag:lost", "user:ann"].iter().all(|part| status.contains(part)), "{status}");
    fails(&mut ask("kick group:all"), 1, &["names nobody"]);
}

#[test]
fn a_limit_that_limits_nothing_or_nobody_is_refused() {
    let home = Home::new();
    for (text, phrase) in [
        ("[[limit]]\nwho = 'a'", "limits nothing"),
        ("[[limit]]\nwho = 'tag:'\nrate = '1MB'", "names nobody"),
        ("[[limit]]\nwho = 'a'\nrate = '1MB'\n[[limit]]\nwho = 'A'\nrate = '2MB'", "two limits"),
    ] {
        home.write("relayd.toml", text);
        fails(&mut home.relayd("check relayd.toml"), 2, &[phrase]);
    }
}
