from recipes.reward import RewardRecipe

if __name__ == "__main__":
    RewardRecipe.main()
