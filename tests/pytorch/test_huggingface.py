"""transformers, accelerate and safetensors on two ranks. `make test-huggingface` runs the same with distilgpt2."""

from launch import SCRIPTS, torchrun


def test_faults_without_the_helper_and_fine_tuning_with_it(tmp_path):
    output = torchrun("huggingface_run.py", "--device=sim", f"--folder={tmp_path}", env={"HF_HUB_OFFLINE": "1"})
    assert output.count("passed check_") == (SCRIPTS / "huggingface_run.py").read_text().count("\ndef check_") > 0
