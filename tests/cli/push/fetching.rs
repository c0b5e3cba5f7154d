//! `--from OWNER/NAME`

use serde_json::json;

use super::mock::Mock;
use crate::workspace::{Workspace, succeeds};

#[test]
fn what_was_pushed_last_answers_by_its_id_and_then_offline() {
    let mock = Mock::start();
    let workspace = Workspace::new();
    let online = |line: &str| succeeds(&mut mock.command(&workspace, line));
    let turn = |role, content| json!({ "role": role, "content": content });
    let messages = [turn("system", "Be brief."), turn("user", "Tea?"), turn("assistant", "Yes.")];
    workspace.write("rows.jsonl", json!({ "messages": messages }).to_string());
    online("push --from llama me/base");
    online("train --adapter lora.toml model.name_or_path=me/base model.quant=nf4");
    workspace.run("merge --from run --output merged --no-verify");

    let generate = |from: &str| format!("generate --from {from} --prompt Tea? --max-new-tokens 8");
    let eval = |from: &str| format!("eval --adapter lora.toml --from {from} --json data.eval=rows.jsonl");
    let loss = |printed: String| {
        serde_json::from_str::<serde_json::Value>(&printed).unwrap()["eval_loss"].as_f64().unwrap()
    };
    let mut losses = Vec::new();
    for local in ["run", "merged"] {
        mock.push(&workspace, local);
        assert_eq!(online(&generate("me/tuned")), workspace.run(&generate(local)));
        let want = loss(workspace.run(&eval(local)));
        assert_eq!(loss(workspace.run(&eval("me/tuned"))), want);
        losses.push(want);
    }
    assert_ne!(losses[0], losses[1]);

    let message = workspace.fails(2, &mut mock.command(&workspace, &generate("me/absent")));
    assert!(message.contains("`me/absent` is not a folder, and the Hub shows no such model"), "{message}");
}

#[test]
fn a_run_that_is_not_here_is_not_sought_on_the_hub() {
    let mock = Mock::start();
    let workspace = Workspace::new();
    workspace.fails(2, &mut mock.command(&workspace, "generate --from runs/lora --prompt Hi"));
    assert!(mock.hub.requests.lock().unwrap().is_empty());
}
