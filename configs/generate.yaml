# fairseq-hydra-generate task.data=DIR common_eval.path=model.pt
defaults:
  - config # fairseq's schema, with the plugin's options under `generation`
  - task: translation
  - scoring: bleu
  - bpe: null
  - tokenizer: null
  - decoder: null
  - _self_

# Write no files, and log as fairseq-generate does.
hydra:
  run:
    dir: .
  output_subdir: null
  job_logging:
    formatters:
      simple:
        format: "%(asctime)s | %(levelname)s | %(name)s | %(message)s"
        datefmt: "%Y-%m-%d %H:%M:%S"
    handlers:
      console:
        stream: ext://sys.stderr
      file:
        delay: true
    root:
      handlers: [console]
