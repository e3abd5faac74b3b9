"""The search for better values of α, β, δ_acc, δ_iou, ρ and ρ_co."""
