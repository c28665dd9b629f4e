title: PaddleFleetX
package: ppfleetx
root: "{family}"
head: hidden_by_vocab
vocab_multiple: 128
