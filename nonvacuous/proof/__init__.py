"""The argument behind a certificate, in the order in which to read it.

1. `split`: which rows a learnt prior saw. They stay out of the bound.
2. `prior`: the distribution that was fixed beforehand, and what choosing it costs.
3. `posterior`: the trained distribution, how it is drawn, and its KL divergence from the prior.
4. `network`: the user's model, as a program from weights and one example to logits.
5. `dense`: the layers whose outputs can be drawn in place of their weights.
6. `sampler`: logits under fresh weights for each example.
7. `counts`: how the rows' losses add up to a count of independent trials.
8. `trials`: the Monte Carlo run.
9. `kind`: what any kind of certificate provides.
10. `certificate`: the record of the figures, and the bound that they give.
11. `certify`: the steps from the arguments to that record.
"""
