# @package _global_
# Scores that reward holding back, and the confidence below which to call a person.
studies: [abstention]
