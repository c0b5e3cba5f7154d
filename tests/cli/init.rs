//! `peft init` on a task, a model and data.

use serde_json::Value;

use crate::workspace::{Workspace, log_of, succeeds};

fn empty_workspace() -> Workspace {
    let workspace = Workspace::new();
    std::fs::remove_file(workspace.path("lora.toml")).unwrap();
    workspace
}

/// A table of 30 rows, in which `N` is the row's number and `K` is that number's remainder by 3.
fn table(header: &str, row: &str) -> String {
    let line =
        |n: usize| format!("{}\n", row.replace('N', &n.to_string()).replace('K', &(n % 3).to_string()));
    format!("{header}\n{}", String::from_iter((0..30).map(line)))
}

#[test]
fn columns_decide_the_task_the_templates_and_the_scores() {
    let workspace = empty_workspace();
    let mut choices = String::new();
    for (flags, header, row) in [
        ("", "Question,Answer", "what is N,it is N"),
        ("", "id;Customer Question;Agent Reply;language", "N;why N;it is N because of this and of that;en"),
        ("", ",english,french", "N,cat N,chat N"),
        ("", "reply,message", "hello N,hi N"),
        ("", "q,context,a", "sum N,of N,N"),
        ("", "text,summary", "a long N,short N"),
        ("", "text,language", "a story N,en"),
        ("", "story", "once N"),
        ("", "review,sentiment", "good N,mood K"),
        ("", "text,category", "good N,mood K"),
        ("", "text,label", "good N,K.5"),
        ("", "task,good_answer,bad_answer", "do N,done N,no N"),
        ("", "query,chosen,rejected", "do N,done N,no N"),
        ("", "text,is_spam", "buy N,K"),
        ("", "title,text,category", "on N,good N,mood K"),
        ("", "reviewId,reviewText,overall", "r N,good N,K"),
        ("", "question,resolution,agent", "why N,so N,name K"),
        ("", "instruction,input,target", "do K,with N,done N"),
        ("", "question1,question2,is_duplicate", "why N,how N,K"),
        ("", "question,answer,score", "why N,so N,1K"),
        ("data.label=toxic", "comment,toxic,threat", "you N,K,K"),
        ("", "anchor,positive", "ask N,find N"),
        ("--task sft", "review,sentiment", "good N,mood K"),
        ("--task grpo", "puzzle,result_answer", "sum N,N"),
        ("--task embed", "title,body", "ask N,find N"),
    ] {
        workspace.write("rows.csv", table(header, row));
        let printed = workspace.run(&format!("init --model llama --data rows.csv {flags}"));
        let is_choice =
            |line: &&str| line.starts_with(' ') && !line.contains("llama") && !line.contains("rows.csv");
        choices += &format!(
            "{header} {flags}\n{}\n\n",
            Vec::from_iter(printed.lines().filter(is_choice)).join("\n")
        );
        assert!(!workspace.run("preview --rows 1").is_empty());
        std::fs::remove_file(workspace.path("lora.toml")).unwrap();
    }
    insta::assert_snapshot!(choices);
}

#[test]
fn its_recipe_trains_and_scores_from_its_own_folder() {
    let workspace = empty_workspace();
    workspace.write("faq.csv", table("\"Say \"\"what\"\"\",My Answer", "what is N,it is N"));
    let printed = workspace.run("init job --model llama --data faq.csv lora.r=2 train.max_steps=1");
    assert!(printed.ends_with("next: cd job && peft train\n"), "{printed}");
    succeeds(workspace.command("train score.max_new_tokens=2").current_dir(workspace.path("job")));
    assert!(workspace.json("job/runs/lora/summary.json")["eval_exact_match"].is_number());
    assert_eq!(workspace.json("job/runs/lora/adapter_config.json")["r"], 2);
}

#[test]
fn its_recipe_is_commented() {
    let workspace = empty_workspace();
    workspace.write("faq.csv", table("q,a", "what is N,it is N"));
    workspace.run("init --model llama --data faq.csv");
    insta::assert_snapshot!(workspace.text("lora.toml"));
}

#[test]
fn every_task_has_a_sample_that_reads() {
    let workspace = empty_workspace();
    let tasks = "sft dpo orpo kto grpo distill reward classify regress multi_label token_classify embed";
    for task in tasks.split(' ') {
        workspace.run(&format!("init {task} --task {task}"));
        let mut preview = workspace.command("preview --model ../llama --rows 1 --json data.max_rows=30");
        if task == "distill" {
            preview.args(["--set", "train.teacher=../llama"]);
        }
        let printed = succeeds(preview.current_dir(workspace.path(task)));
        assert!(serde_json::from_str::<Value>(&printed).unwrap().is_object(), "{task}");
        assert!(workspace.text(&format!("{task}/lora.toml")).contains(&format!("task = \"{task}\"")));
    }
}

#[test]
fn tagged_words_are_found_in_a_text_file() {
    let workspace = empty_workspace();
    workspace.write("train.txt", String::from_iter((0..12).map(|n| format!("in{n}\tO\nOslo\tB-LOC\n\n"))));
    assert!(workspace.run("init --model llama --data train.txt").contains("token_classify"));
}

#[test]
fn a_folders_own_split_is_evaluated() {
    let workspace = empty_workspace();
    workspace.write("set/train.csv", table("question,answer", "what is N,it is N"));
    workspace.write("set/test.csv", table("question,answer", "who is N,he is N"));
    let printed = workspace.run("init --model llama --data set");
    assert!(printed.contains("data.eval = { path = \"set\", max_rows = 200 }"), "{printed}");
}

#[test]
fn a_model_that_is_not_at_hand_still_gets_its_recipe() {
    let workspace = empty_workspace();
    let log = log_of(&mut workspace.command("init --model owner/model --data rows.jsonl"));
    assert!(log.contains("the rows are not tried"), "{log}");
    assert!(workspace.text("lora.toml").contains("\"owner/model\""));
}

#[test]
fn nothing_is_written_where_the_recipe_would_not_run() {
    let workspace = empty_workspace();
    workspace.write("three.csv", table("left,middle,right", "a N,b N,c N"));
    workspace.write("two_answers.csv", table("question,first_answer,second_answer", "a N,b N,c N"));
    workspace.write("broken.csv", table("question,answer", "a N,b N") + "a,b,c\n");
    workspace.write("no_questions.csv", table("id,My Question,My Answer", "N,,b N"));
    workspace.write("no_answers.csv", table("id,question", "N,a N"));
    workspace.write("choices.csv", table("question,option_a,option_b,correct", "a N,b N,c N,K"));
    workspace.write("news.csv", table("Class Index,Title,Description", "K,b N,c N"));
    workspace.write("flags.csv", table("text,toxic,threat", "a N,K,K"));
    workspace.write("no_header.csv", table("Where is my order?,It is on its way.", "a N,b N"));
    let mut messages = String::new();
    for flags in [
        "--data three.csv",
        "--data two_answers.csv",
        "--data no_questions.csv",
        "--data no_answers.csv",
        "--data choices.csv",
        "--data news.csv",
        "--data flags.csv",
        "--data no_header.csv",
        "--data broken.csv",
        "--data missing.csv",
        "--data rows.jsonl --task chat",
        "--data rows.jsonl --task dpo",
        "rows.jsonl",
    ] {
        messages += &format!("{flags}\n{}\n", workspace.refuses(&format!("init --model llama {flags}")));
        assert!(!workspace.path("lora.toml").exists());
    }
    insta::assert_snapshot!(messages);

    workspace.run("init --model llama --data three.csv data.user={{left}} data.assistant={{right}}");
    assert!(workspace.run("preview --rows 1").contains("c 0"));
    let written = workspace.text("lora.toml");
    assert!(workspace.refuses("init --model llama --data rows.jsonl").contains("exists already"));
    assert_eq!(workspace.text("lora.toml"), written);
}
