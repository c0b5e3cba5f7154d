//! Trains an adapter through the library: `cargo run --release --example train -- MODEL DATA FOLDER`

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, data, folder] = &arguments[..] else {
        return Err("give a model, a data file and a new folder".into());
    };
    let adapter = peft::Training::default()
        .set("model.name_or_path", model)
        .set("data.train", data)
        .set("lora.r", 8)
        .set("train.learning_rate", 1e-3)
        .set("train.output_dir", folder)
        .run(|step| println!("step {}: loss {:.4}", step.number, step.loss))?;
    println!("the adapter is in {}", adapter.display());
    Ok(())
}
